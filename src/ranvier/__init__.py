"""An open compiler for AWS Trainium and Inferentia2."""
