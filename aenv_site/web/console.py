"""Gives the console its own routes and middleware, so that a call of the API pays for neither."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from django.conf import settings
from django.http import HttpRequest
from django.utils.module_loading import import_string

Handler = Callable[[HttpRequest], Any]


def middleware(get_response: Handler) -> Handler:
    is_console = re.compile(settings.CONSOLE_PATHS).match

    @cache
    def console() -> Handler:
        handler = get_response
        for name in reversed(settings.CONSOLE_MIDDLEWARE):
            handler = import_string(name)(handler)
        return handler

    def route(request: HttpRequest) -> Any:
        if not is_console(request.path):
            return get_response(request)
        request.urlconf = "sandboxes.console.urls"  # type: ignore[attr-defined]
        return console()(request)

    return route
