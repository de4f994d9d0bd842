from django.urls import path

from sandboxes.usage.api import views

urlpatterns = [
    path("usage/report", views.CostReport.as_view()),
    path("usage/density", views.DensityReport.as_view()),
    path("usage/plan", views.Planner.as_view()),
    path("prices/nodes", views.NodePrices.as_view()),
    path("prices/nodes/<path:node>", views.OneNodePrice.as_view()),
    path("prices/store", views.StorePrices.as_view()),
    path("prices/lists", views.PriceLists.as_view()),
    path("prices/lists/current", views.CurrentPriceList.as_view()),
    path("prices/lists/<str:date>", views.OnePriceList.as_view()),
    path("metrics", views.Prometheus.as_view()),
    path("internal/nodes/usage", views.Samples.as_view()),
]
