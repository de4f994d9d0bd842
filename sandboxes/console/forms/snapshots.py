from typing import Any

from django import forms

from aenv_common.api.errors import ApiError
from sandboxes import snapshots
from sandboxes.models import Team


class TakeSnapshot(forms.Form):
    name = forms.CharField(required=False, max_length=257, help_text="name or name:tag. It always has an ID too.")
    move = forms.BooleanField(label="Move the name if another snapshot has it", required=False)
    memory = forms.BooleanField(label="Keep memory and running processes", required=False, initial=True)

    def __init__(self, team: Team, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._team = team

    def clean(self) -> dict[str, Any]:
        """Adds `holder`: the snapshot that loses the name, if any."""
        asked, holder = self.cleaned_data, None
        if asked.get("name"):
            try:
                name, tag = snapshots.check_name(self._team, asked["name"])
            except ApiError as error:
                raise forms.ValidationError({"name": error.message}) from None
            holder = snapshots.listed_for(self._team).filter(name=name, tag=tag).first()
        if holder and not asked["move"]:
            self.add_error(
                "name",
                f"Snapshot {holder.id} is called {holder.reference}. Choose another name or tag, or tick the box "
                "below. That snapshot then keeps only its ID.",
            )
        return asked | {"holder": holder}
