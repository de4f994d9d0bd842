"""Signing in and out, and one-time links."""

import hashlib
import re
from functools import partial
from typing import Any

from django.contrib import auth
from django.contrib.auth.forms import AuthenticationForm, PasswordChangeForm, SetPasswordForm
from django.contrib.auth.models import User
from django.core.cache import cache
from django.db import IntegrityError
from django.forms import BaseForm, Form
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import reverse

from aenv_common.api.errors import ApiError, Conflict, Forbidden, NotFound
from sandboxes.console.forms.team import NewAccount
from sandboxes.console.guard import refuse
from sandboxes.console.pages import FORM, READ, WRITE, Visit, go, page, public, to_sign_in
from sandboxes.models import Role
from sandboxes.teams import accounts, audit

# Failed sign-ins from one address: for one user name, and for all names together.
MAX_FAILURES = (10, 50)
FAILURE_WINDOW_S = 300
# The actor of a failed sign-in. No account can have this name.
NOBODY = "(not signed in)"


@public(READ)
def home(request: HttpRequest) -> HttpResponse:
    if not isinstance(request.user, User):
        return go(request, reverse("sign_in"))
    team = accounts.teams_of(request.user).order_by("created_at").first()
    if team is None:
        shown = {"title": "You are in no team", "intro": "Ask an admin for an invitation, and open its link."}
        return render(request, "console/entry.html", {**shown, "signed_in_as": request.user}, status=403)
    return go(request, reverse("overview", args=[team.name]))


@public(FORM)
def sign_in(request: HttpRequest) -> HttpResponse:
    posted = request.method == "POST"
    form = AuthenticationForm(request, request.POST if posted else None, label_suffix="")
    if posted:
        counters = _failure_counters(request)
        if any(cache.get(counter, 0) >= most for counter, most in zip(counters, MAX_FAILURES, strict=True)):
            raise ApiError(429, f"Too many failed sign-ins. Try again in {FAILURE_WINDOW_S // 60} minutes.")
        # Counted before the slow check of the password, so that guesses made at the same time count too.
        for counter in counters:
            cache.add(counter, 0, FAILURE_WINDOW_S)
            cache.incr(counter)
        if form.is_valid():
            cache.delete(counters[0])
            cache.set(counters[1], cache.get(counters[1], 1) - 1, FAILURE_WINDOW_S)
            _log_in(request, form.get_user())
            wanted = request.GET.get("next", "")
            return go(request, wanted if re.fullmatch(r"/console/[!-~]*", wanted) else reverse("home"))
        _record_failure(request)
    hint = "" if accounts.has_operator() else "There is no account yet. Open the one-time link that aenv up printed."
    return _entry_form(request, form, title="Sign in", submit="Sign in", intro=hint)


def _failure_counters(request: HttpRequest) -> tuple[str, ...]:
    address, name = request.headers.get("X-Forwarded-For", ""), request.POST.get("username", "").strip().casefold()
    return tuple(hashlib.sha256(ascii(key).encode()).hexdigest() for key in ((address, name), address))


def _log_in(request: HttpRequest, user: User) -> None:
    auth.login(request, user)
    audit.actor.set(user.username)
    audit.record(None, "account.sign_in", user.username, f"from {_address_of(request)}")


def _record_failure(request: HttpRequest) -> None:
    """A name that no account has is left out, since it may be a password in the wrong field."""
    name = request.POST.get("username", "").strip()
    account = None if "\0" in name else User.objects.filter(username=name).first()
    why = "no such account" if account is None else "wrong password" if account.is_active else "the account is disabled"
    audit.actor.set(NOBODY)
    audit.record(None, "account.sign_in_failed", name if account else "", f"from {_address_of(request)}: {why}")


def _address_of(request: HttpRequest) -> str:
    return request.headers.get("X-Forwarded-For", "unknown")


def _entry_form(request: HttpRequest, form: BaseForm, **context: Any) -> HttpResponse:
    return render(request, "console/entry.html", {"form": form, **context}, status=400 if form.errors else 200)


@public(WRITE)
def sign_out(request: HttpRequest) -> HttpResponse:
    auth.logout(request)
    return to_sign_in(request)


@public(FORM)
def join(request: HttpRequest, token: str) -> HttpResponse:
    """Only a POST uses the link up, so a chat program's preview of it does not."""
    invitation = accounts.access_invitation(token)
    given = request.POST if request.method == "POST" else None
    title = f"Join {invitation.team}" if invitation.team else "Set up your admin account"
    intro = (
        f"You are invited as {invitation.role}." if invitation.team else "It will manage all teams, quotas and prices."
    )
    form: Any
    if invitation.user:
        form, submit = SetPasswordForm(invitation.user, given, label_suffix=""), "Set password"
        title, intro = "Choose a new password", f"For the account {invitation.user}."
    elif isinstance(request.user, User):
        form, submit = Form(given), f"Continue as {request.user}"
    else:
        form, submit = NewAccount(given, label_suffix=""), "Create account"
    if not form.is_valid():
        signed_in_as = None if form.fields else request.user
        return _entry_form(request, form, title=title, submit=submit, intro=intro, signed_in_as=signed_in_as)
    user: Any = form.save(commit=False) if form.fields else request.user
    try:
        accounts.accept(invitation, user)
    except IntegrityError:
        raise Conflict("That name has just been taken. Go back, and choose another.") from None
    if form.fields:
        _log_in(request, user)
    return go(request, reverse("overview", args=[invitation.team.name]) if invitation.team else reverse("home"))


@page(Role.VIEWER, FORM)
def change_password(visit: Visit) -> HttpResponse:
    def change(asked: dict[str, Any]) -> HttpResponse:
        visit.user.set_password(asked["new_password1"])
        visit.user.save(update_fields=["password"])
        auth.update_session_auth_hash(visit.request, visit.user)
        audit.record(None, "password.change", visit.user.username)
        return visit.go("overview", notice="Your password is changed, and your other sessions are signed out.")

    return visit.form(partial(PasswordChangeForm, visit.user), change, title="Change password", submit="Change")


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    return refuse(request, NotFound("The console has no such page."))


def server_error(request: HttpRequest) -> HttpResponse:
    return refuse(request, ApiError(500, "aenv hit an internal error. The web process's log has the details."))


def forged(request: HttpRequest, reason: str = "") -> HttpResponse:
    return refuse(request, Forbidden(f"The form is stale, or from another site. Reload it and try again. ({reason})"))
