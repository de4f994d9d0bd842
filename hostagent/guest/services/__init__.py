"""Runs a Compose stack. Only a guest whose image has a services.json loads this package.

Each service gets a container: namespaces and a root of its own, with an *inner* daemon as its first process.

    the outer daemon    has every TCP port (`routes`), and starts the services in order (`supervisor`, `client`)
    the keeper          makes the containers (`roots`, `network`, `confinement`), and again if one is killed
    an inner daemon     serves envd on Unix sockets (`inner`), and runs its service (`runner`, `health`)

What a service has done is known to its inner daemon, so the outer one can be restarted. But root in a container can
take over that daemon, which therefore knows nothing of the other services, and is not trusted.
"""
