"""The route that has an image converted ahead of its first create."""

from rest_framework import serializers

from aenv_common.api.forms import Flag, Form, Text
from aenv_common.api.responses import Sparse
from aenv_common.api.views import route
from templates_app import images
from templates_app.api.base import TemplateApiView
from templates_app.models import Build, Status


class WantedImage(Form):
    image = Text(max_length=600, help_text="`docker://` and the image's reference")
    refresh = Flag(default=False, help_text="Ask the registry again, in case the tag has moved")


class ImageBuild(Sparse):
    templateID = serializers.CharField(source="template.id")
    buildID = serializers.UUIDField(source="id")
    status = serializers.ChoiceField(Status.values)


class ImagesView(TemplateApiView):
    @route("requestImage", {202: ImageBuild}, body=WantedImage)
    def post(self) -> Build:
        """Start to convert an image, unless that is done or under way. Follow it as any other build."""
        return images.request(self.team, self.body["image"], refresh=self.body["refresh"])
