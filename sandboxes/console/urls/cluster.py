from sandboxes.console.urls.names import path
from sandboxes.console.views import nodes, overview

routes = [
    path("", overview.overview, name="overview"),
    path("jump", overview.jump, name="jump"),
    path("nodes", nodes.nodes, name="nodes"),
    path("nodes/<name:node_id>", nodes.one_node, name="node"),
    path("nodes/<name:node_id>/cache", nodes.cache, name="node_cache"),
    path("nodes/<name:node_id>/drain", nodes.drain, name="drain_node"),
    path("nodes/<name:node_id>/undrain", nodes.undrain, name="undrain_node"),
]
