from sandboxes.console.urls.names import path
from sandboxes.console.views import cost, prices

routes = [
    path("nodes/<name:node_id>/price", prices.price_node, name="price_node"),
    path("cost", cost.cost, name="cost"),
    path("cost/planner", cost.planner, name="planner"),
    path("cost/prices", prices.listed, name="prices"),
    path("cost/store-price", prices.price_store, name="price_store"),
    path("cost/prices/<name:date>", prices.edit_list, name="edit_prices"),
    path("cost/prices/<name:date>/delete", prices.delete_list, name="delete_prices"),
]
