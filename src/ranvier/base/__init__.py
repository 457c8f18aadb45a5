"""Small things that every layer uses: types, index expressions, locations and files."""
