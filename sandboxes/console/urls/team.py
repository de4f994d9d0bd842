from sandboxes.console.urls.names import path
from sandboxes.console.views import activity, entry, team

routes = [
    path("activity", activity.activity, name="activity"),
    path("activity/transitions", activity.transitions, name="transitions"),
    path("keys", activity.keys, name="keys"),
    path("keys/new", activity.create_key, name="create_key"),
    path("keys/<uuid:key_id>/revoke", activity.revoke_key, name="revoke_key"),
    path("team", team.team, name="team"),
    path("team/quotas", team.set_quotas, name="set_quotas"),
    path("team/invite", team.invite, name="invite"),
    path("team/invitations/<int:invitation_id>/withdraw", team.withdraw, name="withdraw"),
    path("team/members/<int:member_id>/role", team.change_role, name="change_role"),
    path("team/members/<int:member_id>/remove", team.remove, name="remove_member"),
    path("team/members/<int:member_id>/password", team.reset_password, name="reset_password"),
    path("new-team", team.create_team, name="create_team"),
    path("password", entry.change_password, name="change_password"),
]
