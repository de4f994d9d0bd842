from django import forms
from django.contrib.auth.forms import BaseUserCreationForm
from django.contrib.auth.models import User

from sandboxes.models import Role, Team

MAX_QUOTA = 2**31 - 1


class NewKey(forms.Form):
    name = forms.CharField(max_length=128, help_text="Who or what will use it. The activity trail shows this name.")


class NewKeyOfOperator(NewKey):
    operator = forms.BooleanField(label="May also read every team's usage and set prices", required=False)


class ChangeRole(forms.Form):
    role = forms.TypedChoiceField(
        choices=Role.choices,
        coerce=Role,
        initial=Role.MEMBER,
        help_text="Viewers look. Members also act on sandboxes and their files. Admins also manage people and keys.",
    )


class Invite(ChangeRole):
    note = forms.CharField(label="For", max_length=128, help_text="A reminder for admins. They choose their own name.")
    field_order = ["note", "role"]


class NewTeam(forms.Form):
    name = forms.RegexField(
        r"^[a-z0-9][a-z0-9_-]*\Z",
        max_length=Team._meta.get_field("name").max_length,
        strip=True,
        help_text="It appears in the console's addresses.",
        error_messages={"invalid": "Use lower-case letters, digits, dashes and underscores."},
    )


class Quotas(forms.Form):
    max_sandboxes = forms.IntegerField(label="Sandboxes", required=False, min_value=0, max_value=MAX_QUOTA)
    max_cpu_count = forms.IntegerField(label="vCPUs", required=False, min_value=0, max_value=MAX_QUOTA)
    max_memory_mib = forms.IntegerField(label="Memory, MiB", required=False, min_value=0, max_value=MAX_QUOTA)


class NewAccount(BaseUserCreationForm):
    def clean_username(self) -> str:
        name = self.cleaned_data["username"]
        if User.objects.filter(username__iexact=name).exists():
            raise forms.ValidationError("That name is taken. If it is yours, sign in, then open this link again.")
        return name
