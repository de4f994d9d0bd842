"""Who may do what in a team, and the one-time links that let people in."""

import secrets
from datetime import timedelta
from typing import Any

from django.contrib.auth import SESSION_KEY
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from aenv_common.api.errors import Conflict, NotFound
from sandboxes.models import ApiKey, Invitation, Membership, Role, Team
from sandboxes.models.teams import digest_of
from sandboxes.teams import audit

LINK_LIFETIME = timedelta(days=3)
LINK_IS_SPENT = "This link has been used, withdrawn or has expired. Ask an admin for a new one."


def teams_of(user: User) -> QuerySet[Team]:
    teams = Team.objects.order_by("name")
    return teams if user.is_superuser else teams.filter(memberships__user=user)


def access_team(user: User, name: str) -> tuple[Team, Role]:
    """An operator is an admin of every team. To anyone else, a team that is not theirs looks like a missing one."""
    if "\0" not in name:
        if user.is_superuser:
            if team := Team.objects.filter(name=name).first():
                return team, Role.ADMIN
        elif membership := Membership.objects.filter(user=user, team__name=name).select_related("team").first():
            return membership.team, Role(membership.role)
    raise NotFound(f"You are in no team called {name[:64]!r}.")


def invite(**terms: Any) -> str:
    """Returns the link's token, which is not stored. `terms` are fields of `Invitation`."""
    token = secrets.token_urlsafe(24)
    Invitation.objects.create(digest=digest_of(token), expires_at=timezone.now() + LINK_LIFETIME, **terms)
    return token


def invite_operator() -> str:
    """Withdraws any earlier link for a new operator, since those end up in logs."""
    Invitation.objects.filter(operator=True).delete()
    return invite(operator=True)


def offer_new_password(user: User, *, by: User | None = None) -> str:
    if not user.is_active:
        raise Conflict(f"The account {user} is disabled. An operator can enable it in Django's admin.")
    Invitation.objects.filter(user=user).delete()
    return invite(user=user, made_by=by)


def has_operator() -> bool:
    return User.objects.filter(is_superuser=True, is_active=True).exists()


def check_other_operator(user: User) -> None:
    """Before an account stops being an operator. The caller holds a transaction until it has saved that."""
    # The locks keep two operators from each demoting the other.
    operators = User.objects.select_for_update(no_key=True).filter(is_superuser=True, is_active=True).order_by("pk")
    if list(operators) == [user]:
        raise Conflict(f"{user} is the only operator. Make someone else an operator first.")


def open_invitations() -> QuerySet[Invitation]:
    return Invitation.objects.filter(expires_at__gt=timezone.now())


def links_around(team: Team, *, of_operators: bool) -> QuerySet[Invitation]:
    """The open links that lead into the team: its invitations, and those that set a member's password."""
    wanted = Q(team=team) | Q(user__in=team.memberships.values("user"))
    if of_operators:
        wanted |= Q(operator=True) | Q(user__is_superuser=True)
    return open_invitations().filter(wanted).select_related("user", "made_by").order_by("expires_at")


def forget_expired() -> None:
    Invitation.objects.filter(expires_at__lt=timezone.now()).delete()
    Session.objects.filter(expire_date__lt=timezone.now()).delete()


def access_invitation(token: str) -> Invitation:
    invitation = open_invitations().filter(digest=digest_of(token)).select_related("team", "user").first()
    if invitation is None:
        raise NotFound(LINK_IS_SPENT)
    return invitation


def accept(invitation: Invitation, user: User) -> None:
    """Spends the link and saves `user`, who may be new or have a new password."""
    audit.actor.set(user.username)
    with transaction.atomic():
        deleted, _ = Invitation.objects.filter(pk=invitation.pk).delete()
        if not deleted:
            raise NotFound(LINK_IS_SPENT)
        user.is_superuser |= invitation.operator
        # An account that exists may have been changed since it was read, so only the link's own effect is written.
        changed = ["password"] if invitation.user else ["is_superuser"] if invitation.operator else []
        user.save(update_fields=changed if user.pk else None)
        if invitation.team:
            membership, _ = Membership.objects.get_or_create(
                team=invitation.team, user=user, defaults={"role": invitation.role}
            )
            # A link never takes away what its user already has.
            if not Role(membership.role).covers(Role(invitation.role)):
                Membership.objects.filter(pk=membership.pk).update(role=invitation.role)
            audit.record(invitation.team, "member.join", user.username, f"as {invitation.role}")
        else:
            audit.record(None, "operator.join" if invitation.operator else "password.reset", user.username)


def set_role(membership: Membership, role: Role | None, *, by: User) -> None:
    """Without a role, it removes the member."""
    with transaction.atomic():
        # The lock keeps two admins from each demoting the other.
        team = Team.objects.select_for_update(no_key=True).get(pk=membership.team_id)
        row = team.memberships.filter(pk=membership.pk)
        other_admins = team.memberships.filter(role=Role.ADMIN).exclude(pk=membership.pk)
        if role != Role.ADMIN and not by.is_superuser and not other_admins.exists():
            raise Conflict("A team keeps at least one admin. Make someone else an admin first.")
        if role is None:
            row.delete()
            Invitation.objects.filter(user=membership.user).delete()
            audit.record(team, "member.remove", membership.user.username)
        else:
            row.update(role=role)
            audit.record(team, "member.change_role", membership.user.username, f"from {membership.role} to {role}")
        if membership.role == Role.ADMIN != role:
            # Release 0.1.0 did not record who made an invitation.
            team.invitations.filter(made_by=None).delete()
        follow_rights(membership.user)


def follow_rights(user: User) -> None:
    """Ends the links, keys and sessions that came from rights which the account no longer has."""
    user.refresh_from_db()
    if user.is_active and user.is_superuser:
        return
    held = user.memberships.all() if user.is_active else user.memberships.none()
    Invitation.objects.filter(made_by=user).exclude(team__in=held.filter(role=Role.ADMIN).values("team")).delete()
    # A key can do what a member can.
    backed = Q(operator=False, team__in=held.exclude(role=Role.VIEWER).values("team"))
    for key in ApiKey.objects.filter(made_by=user).exclude(backed).select_related("team"):
        audit.record(key.team, "key.revoke", str(key), f"made by {user}, who has lost the right to it")
        key.delete()
    if not user.is_active:
        Invitation.objects.filter(user=user).delete()
        # Django only ignores them, and would honour them again if the account were enabled.
        own = [each.pk for each in Session.objects.all() if each.get_decoded().get(SESSION_KEY) == str(user.pk)]
        Session.objects.filter(pk__in=own).delete()
