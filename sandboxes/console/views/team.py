"""Members, invitations, quotas and teams."""

from dataclasses import replace
from typing import Any

from django.http import HttpResponse
from django.urls import reverse

from aenv_common.api.errors import Conflict, Forbidden, NotFound
from sandboxes.console.forms import team as forms
from sandboxes.console.pages import FORM, WRITE, Visit, go, page
from sandboxes.models import Membership, Role, Team
from sandboxes.teams import accounts, audit, quotas


@page(Role.VIEWER)
def team(visit: Visit) -> HttpResponse:
    return visit.render(
        "team",
        members=visit.team.memberships.select_related("user").order_by("user__username"),
        links=accounts.links_around(visit.team, of_operators=visit.is_operator) if visit.may_manage else [],
        quotas=quotas.quotas_of(visit.team),
    )


def _show_link(visit: Visit, title: str, token: str) -> HttpResponse:
    intro = f"Send this link to them. It works once, within {accounts.LINK_LIFETIME.days} days, and is not shown again."
    link = visit.request.build_absolute_uri(reverse("join", args=[token]))
    return visit.render("secret", title=title, intro=intro, secret=link, back=visit.url("team"))


@page(Role.ADMIN, FORM)
def invite(visit: Visit) -> HttpResponse:
    def act(asked: dict[str, Any]) -> HttpResponse:
        token = accounts.invite(team=visit.team, made_by=visit.user, **asked)
        visit.record("member.invite", asked["note"], f"as {asked['role']}")
        return _show_link(visit, f"Invitation for {asked['note']}", token)

    return visit.form(forms.Invite, act, title=f"Invite to {visit.team}", submit="Make link", once=True)


@page(Role.ADMIN, WRITE)
def withdraw(visit: Visit, invitation_id: int) -> HttpResponse:
    link = accounts.links_around(visit.team, of_operators=visit.is_operator).filter(id=invitation_id).first()
    if link is None:
        raise NotFound("The team has no such link. It may have been used, or have expired.")
    if link.team_id is None and not visit.is_operator:
        raise Forbidden("Only an operator can withdraw a link that sets a password.")
    link.delete()
    if link.user:
        audit.record(None, "password.withdraw_reset", link.user.username)
    elif link.operator:
        audit.record(None, "operator.withdraw_invitation")
    else:
        visit.record("member.withdraw_invitation", link.note)
    return visit.go("team", notice=f"Withdrew the link for {link.user or link.note or 'a new operator'}.")


def _access_member(visit: Visit, member_id: int) -> Membership:
    membership = visit.team.memberships.filter(id=member_id).select_related("user").first()
    if membership is None:
        raise NotFound("The team has no such member.")
    return membership


def _about_keys(member: Membership, cause: str) -> str:
    keys = [] if member.user.is_superuser else member.team.keys.filter(made_by=member.user).order_by("created_at")
    listed = ", ".join(map(str, keys))
    return f"{cause} revokes the API keys that they made, so replace any that is in use: {listed}." if listed else ""


@page(Role.ADMIN, FORM)
def change_role(visit: Visit, member_id: int) -> HttpResponse:
    member = _access_member(visit, member_id)

    def act(asked: dict[str, Any]) -> HttpResponse:
        accounts.set_role(member, asked["role"], by=visit.user)
        return visit.go("team")

    shown = {"title": f"Role of {member.user}", "submit": "Save", "intro": _about_keys(member, "Making them a viewer")}
    return visit.form(forms.ChangeRole, act, initial={"role": member.role}, **shown)


@page(Role.ADMIN, FORM)
def remove(visit: Visit, member_id: int) -> HttpResponse:
    member = _access_member(visit, member_id)

    def act() -> HttpResponse:
        accounts.set_role(member, None, by=visit.user)
        return go(visit.request, reverse("home") if member.user == visit.user else visit.url("team"))

    intro = f"Their terminals close, and their unused links end. {_about_keys(member, 'This')}"
    return visit.confirm(act, title=f"Remove {member.user}", submit="Remove", intro=intro, danger=True)


@page(Role.ADMIN, FORM, operator=True)
def reset_password(visit: Visit, member_id: int) -> HttpResponse:
    """Not for a team's admin, since the account may be in other teams too."""
    user = _access_member(visit, member_id).user

    def act() -> HttpResponse:
        token = accounts.offer_new_password(user, by=visit.user)
        audit.record(None, "password.offer_reset", user.username)
        return _show_link(visit, f"New password for {user}", token)

    intro = "The old password works until the link is used."
    return visit.confirm(act, title=f"Reset the password of {user}", submit="Make link", intro=intro, once=True)


@page(Role.ADMIN, FORM, operator=True)
def set_quotas(visit: Visit) -> HttpResponse:
    def act(asked: dict[str, Any]) -> HttpResponse:
        Team.objects.filter(pk=visit.team.pk).update(**asked)
        told = ", ".join(f"{name} {'unlimited' if limit is None else limit}" for name, limit in asked.items())
        visit.record("quota.set", visit.team.name, told)
        return visit.go("team", notice="Saved the quotas.")

    initial = {name: getattr(visit.team, name) for name in forms.Quotas.base_fields}
    intro = "The most that the team may run at once. Empty is no limit. Lowering one stops nothing that runs."
    return visit.form(forms.Quotas, act, initial=initial, title=f"Quotas of {visit.team}", submit="Save", intro=intro)


@page(Role.ADMIN, FORM, operator=True)
def create_team(visit: Visit) -> HttpResponse:
    def act(asked: dict[str, Any]) -> HttpResponse:
        made, is_new = Team.objects.get_or_create(name=asked["name"])
        if not is_new:
            raise Conflict(f"There is already a team called {made.name}.")
        audit.record(made, "team.create", made.name)
        return replace(visit, team=made).go("team", notice=f"Made the team {made.name}. Now invite its members.")

    intro = "Teams see nothing of each other's sandboxes, snapshots, templates or keys."
    return visit.form(forms.NewTeam, act, title="New team", submit="Create team", intro=intro)
