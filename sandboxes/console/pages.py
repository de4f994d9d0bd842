"""What every page has in common: the user, the team, and the check of the user's role."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.urls import reverse
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.http import require_http_methods

from aenv_common.api.errors import ApiError, BadRequest, Conflict, Forbidden
from sandboxes import lifecycle
from sandboxes.console.guard import refuse
from sandboxes.models import Role, Sandbox, Team
from sandboxes.teams import accounts, audit

View = Callable[..., HttpResponse]
READ, WRITE, FORM = ("GET", "HEAD"), ("POST",), ("GET", "HEAD", "POST")
# The key in the session for the tokens of the last forms that may be sent only once.
SENT_FORMS, MAX_SENT_FORMS = "sent_forms", 50


@dataclass(frozen=True)
class Visit:
    request: HttpRequest
    user: User
    team: Team
    role: Role

    @classmethod
    def begin(cls, request: HttpRequest, user: User, team_name: str, needed: Role) -> "Visit":
        team, role = accounts.access_team(user, team_name)
        if not role.covers(needed):
            raise Forbidden(f"This needs the {needed} role, and yours in {team.name} is {role}. Ask one of its admins.")
        audit.actor.set(user.username)
        return cls(request, user, team, role)

    @property
    def may_act(self) -> bool:
        return self.role.covers(Role.MEMBER)

    @property
    def may_manage(self) -> bool:
        return self.role.covers(Role.ADMIN)

    @property
    def is_operator(self) -> bool:
        return self.user.is_superuser

    def teams(self) -> list[Team]:
        return list(accounts.teams_of(self.user))

    def sandbox(self, sandbox_id: str, *, even_ended: bool = False) -> Sandbox:
        return lifecycle.access_sandbox(self.team, sandbox_id, even_ended=even_ended)

    def asked(self, name: str, default: str = "") -> str:
        value = self.request.GET.get(name, default)
        if "\0" in value:
            raise BadRequest(f"{name} cannot hold a NUL character.")
        return value

    def chosen(self, name: str, choices: Any, default: str) -> str:
        value = self.asked(name) or default
        if value not in choices:
            raise BadRequest(f"{name} must be one of: {', '.join(filter(None, choices))}.")
        return value

    def row_id(self, name: str) -> int:
        """The parameter that a log is paged by, or 0."""
        text = self.asked(name) or "0"
        if not (text.isascii() and text.isdigit() and len(text) < 18):
            raise BadRequest(f"{name} must be the number of an entry.")
        return int(text)

    def url(self, route: str, /, *arguments: Any, **query: Any) -> str:
        given = {name: value for name, value in query.items() if value not in (None, "")}
        return reverse(route, args=[self.team.name, *arguments], query=given)

    def render(self, template: str, /, status: int = 200, **context: Any) -> HttpResponse:
        frame = "console/dialog.html" if is_fragment(self.request) else "console/frame.html"
        context = {"visit": self, "frame": frame, **context}
        return render(self.request, f"console/{template}.html", context, status=status)

    def go(self, route: str, /, *arguments: Any, notice: str = "", **query: Any) -> HttpResponse:
        if notice:
            messages.success(self.request, notice)
        return go(self.request, self.url(route, *arguments, **query))

    def record(self, action: str, target: str, detail: str = "") -> None:
        audit.record(self.team, action, target, detail)

    def form(
        self, kind: Callable[..., forms.Form], act: Callable[[dict[str, Any]], HttpResponse], **context: Any
    ) -> HttpResponse:
        """Shows a form, as a page or in a dialog, until `act` accepts what was entered.

        Give `once=True` if `act` answers with a secret and not a redirect, since reloading that sends the form again.
        """
        posted = self.request.method == "POST"
        if context.get("once"):
            act, context["once"] = partial(self._once, act), secrets.token_hex(8)
        form = kind(self.request.POST if posted else None, initial=context.pop("initial", None), label_suffix="")
        status = 400 if posted else 200
        if form.is_valid():
            try:
                return act(form.cleaned_data)
            except ApiError as error:
                form.add_error(None, error.message)
                status = error.status
        # htmx does not show a response that has an error status.
        status = 200 if is_fragment(self.request) else status
        return self.render(context.pop("template", "form"), status, form=form, **context)

    def _once(self, act: Callable[[dict[str, Any]], HttpResponse], asked: dict[str, Any]) -> HttpResponse:
        token, sent = self.request.POST.get("once", "")[:64], self.request.session.get(SENT_FORMS, [])
        if token in sent:
            raise Conflict(
                "This form has been sent before, so nothing new was made. What it made is not shown again:"
                " if you did not copy that, revoke it and make another."
            )
        response = act(asked)
        if token:
            self.request.session[SENT_FORMS] = [*sent, token][-MAX_SENT_FORMS:]
        return response

    def confirm(self, act: Callable[[], HttpResponse], **context: Any) -> HttpResponse:
        return self.form(forms.Form, lambda _: act(), **context)


def is_fragment(request: HttpRequest) -> bool:
    return "HX-Request" in request.headers


def go(request: HttpRequest, url: str) -> HttpResponse:
    if is_fragment(request):
        return HttpResponse(headers={"HX-Redirect": url})
    return HttpResponseRedirect(url, status=303)


def to_sign_in(request: HttpRequest) -> HttpResponse:
    comes_back = request.method == "GET" and not is_fragment(request)
    return go(request, reverse("sign_in", query={"next": request.get_full_path()} if comes_back else None))


def public(methods: tuple[str, ...]) -> Callable[[View], View]:
    """For a view that belongs to no team."""

    def decorate(view: View) -> View:
        @require_http_methods(list(methods))
        @csrf_protect
        @wraps(view)
        def with_error_page(request: HttpRequest, **arguments: Any) -> HttpResponse:
            try:
                return view(request, **arguments)
            except ApiError as error:
                return refuse(request, error)

        return with_error_page

    return decorate


def page(role: Role, methods: tuple[str, ...] = READ, *, operator: bool = False) -> Callable[[View], View]:
    """The view gets a `Visit` in place of the request and the team's name."""

    def decorate(view: View) -> View:
        @public(methods)
        @wraps(view)
        def checked(request: HttpRequest, team: str, **arguments: Any) -> HttpResponse:
            if not isinstance(request.user, User):
                return to_sign_in(request)
            visit = Visit.begin(request, request.user, team, role)
            try:
                if operator and not visit.is_operator:
                    raise Forbidden("This concerns every team, so it is for the installation's operators.")
                return view(visit, **arguments)
            except ApiError as error:
                return visit.render("problem", error.status, error=error)

        return checked

    return decorate
