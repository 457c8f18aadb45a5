class ParserFrontend:
    pass


def resolve_frontend_cls():
    return ParserFrontend
