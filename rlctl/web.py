"""Requests to addresses that the user named, and to no others."""

import urllib.request


class _StayPut(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def opener() -> urllib.request.OpenerDirector:
    """A redirect is a failure, since the body and any key would go along."""
    return urllib.request.build_opener(_StayPut)
