from django.urls import path

from sandboxes.runs.api import views

urlpatterns = [
    path("runs", views.Runs.as_view()),
    path("runs/<str:runID>", views.OneRun.as_view()),
    path("runs/<str:runID>/export", views.Export.as_view()),
    path("runs/<str:runID>/tasks", views.Tasks.as_view()),
    path("runs/<str:runID>/rollouts", views.Rollouts.as_view()),
    path("runs/<str:runID>/rollouts/<str:rolloutID>", views.OneRollout.as_view()),
]
