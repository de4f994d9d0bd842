"""The settings of every program that runs with Django, from the environment variables that docs/settings.md lists."""

from pathlib import Path
from typing import Any

from aenv_common.settings import Environment
from aenv_site import setting_values as values

env = Environment()

AENV_DATA_DIR = values.data_dir()
AENV_STORE_URL = env.text("AENV_STORE_URL", (AENV_DATA_DIR / "store").as_uri())
AENV_DOMAIN = env.text("AENV_DOMAIN", "localhost:8000")
AENV_BEHIND_PROXY = env.switch("AENV_BEHIND_PROXY")
AENV_OPEN_INTERPRETER = env.switch("AENV_OPEN_INTERPRETER")
AENV_JOIN_TOKEN = env.text("AENV_JOIN_TOKEN") or values.stored_secret(AENV_DATA_DIR / "join_token")
AENV_COLLECTION_GRACE_S = env.integer("AENV_COLLECTION_GRACE_S", 3600)
AENV_TIMEOUT_SCALE = env.timeout_scale()
AENV_NODE_LOST_AFTER_S = env.read("AENV_NODE_LOST_AFTER_S", values.lost_after_s, "10 to 86400, or 0 for never", "60")
AENV_HISTORY_DAYS = env.integer("AENV_HISTORY_DAYS", 30, highest=36500)
AENV_RUN_DAYS = env.integer("AENV_RUN_DAYS", 90, highest=36500)
AENV_RUN_TRANSCRIPTS_MIB = env.integer("AENV_RUN_TRANSCRIPTS_MIB", 2048)
AENV_USAGE_INTERVAL_S = env.usage_interval_s()
AENV_USAGE_RETENTION = env.read(
    "AENV_USAGE_RETENTION", values.retention_s, f"times in h or d, like {values.DEFAULT_RETENTION}", ""
)

AENV_WEB_PROCESSES = env.process_count("AENV_WEB_PROCESSES", cores_each=8)
# How many threads a web process keeps between requests, each with its connection to the database.
IDLE_REQUEST_THREADS = max(16 // AENV_WEB_PROCESSES, 4)

AENV_BUILD_TIMEOUT_S = env.integer("AENV_BUILD_TIMEOUT_S", 3600)
AENV_BUILD_CACHE_DAYS = env.integer("AENV_BUILD_CACHE_DAYS", 14)
AENV_IMAGE_LIMIT_MIB = env.integer("AENV_IMAGE_LIMIT_MIB", 32768)
AENV_IMAGE_LIMIT_ENTRIES = env.integer("AENV_IMAGE_LIMIT_ENTRIES", 2_000_000)
AENV_LAYER_CACHE_MIB = env.integer("AENV_LAYER_CACHE_MIB", 4096)
AENV_IMAGE_ALIASES = dict(
    env.items(
        "AENV_IMAGE_ALIASES",
        values.image_alias,
        "IMAGE=TEMPLATE pairs",
        "e2bdev/base=base,e2bdev/code-interpreter=code-interpreter-v1",
    )
)
_REGISTRY = "host[:port] or an http or https URL, with no login"
AENV_REGISTRY_MIRRORS = dict(
    env.items("AENV_REGISTRY_MIRRORS", values.registry_mirror, f"FROM=TO pairs, where TO is {_REGISTRY}")
)
AENV_PRIVATE_REGISTRIES = env.items("AENV_PRIVATE_REGISTRIES", values.private_registry, f"a list of {_REGISTRY}")
HTTPS_PROXY = env.text("HTTPS_PROXY") or env.text("https_proxy")
NO_PROXY = (env.text("NO_PROXY") or env.text("no_proxy")).replace(",", " ").split()
AENV_PROXY_DOMAINS = env.items("AENV_PROXY_DOMAINS", values.domain, "a list of domains", values.REGISTRY_DOMAINS)
AENV_REGISTRY_AUTH_FILE = env.file("AENV_REGISTRY_AUTH_FILE")
AENV_EXTRA_CA_FILE = env.file("AENV_EXTRA_CA_FILE")
AENV_PIP_INDEX_URL = env.text("AENV_PIP_INDEX_URL")
AENV_NPM_REGISTRY_URL = env.text("AENV_NPM_REGISTRY_URL")
AENV_APT_MIRRORS = dict(env.items("AENV_APT_MIRRORS", values.pair, "FROM=TO pairs"))

SECRET_KEY = env.text("AENV_SECRET_KEY") or values.stored_secret(AENV_DATA_DIR / "secret_key")
DEBUG = False
# Requests are authorised by key, and an installation answers to whatever name its clients reach it by.
ALLOWED_HOSTS = ["*"]
# Only the gateway can reach the web process, and it sets this header itself.
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
ROOT_URLCONF = "aenv_site.urls"
CONSOLE_PATHS = r"/(?:\Z|console(?:/|\Z))"
APPEND_SLASH = False
USE_I18N = False
USE_TZ = True
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = [
    # SimpleAdminConfig loads no admin module until the console is asked for.
    "django.contrib.admin.apps.SimpleAdminConfig",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "drf_spectacular",
    "sandboxes",
    "templates_app",
]
MIDDLEWARE = ["aenv_site.web.console.middleware", "corsheaders.middleware.CorsMiddleware"]
# Safe for every origin, because the API takes no cookies.
CORS_ALLOW_ALL_ORIGINS = True
CORS_URLS_REGEX = rf"(?!{CONSOLE_PATHS})"
CORS_ALLOW_HEADERS = ["*", "authorization"]
CORS_EXPOSE_HEADERS = ["*"]
# The gateway has a limit of its own, and hands on each body whole, with its length.
DATA_UPLOAD_MAX_MEMORY_SIZE = 4 * 2**20

DATABASES: dict[str, Any] = {
    "default": env.read("AENV_DATABASE_URL", values.database, "a URL like postgres://user:password@host/name")
    if env.text("AENV_DATABASE_URL")
    else {"ENGINE": "django.db.backends.sqlite3", "NAME": AENV_DATA_DIR / "db.sqlite3"}
}
DATABASES["default"] |= {"CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}
if DATABASES["default"]["ENGINE"] == "django.db.backends.sqlite3":
    DATABASES["default"]["OPTIONS"] = {
        # A deferred transaction that turns from reading to writing fails at once instead of waiting its turn.
        "transaction_mode": "IMMEDIATE",
        "timeout": 30,
        "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
    }
elif DATABASES["default"]["ENGINE"] == "django.db.backends.postgresql":
    # So that a server that has gone silent fails a query, instead of holding its thread for a quarter of an hour.
    DATABASES["default"]["OPTIONS"] = {
        "connect_timeout": 5,
        "keepalives_idle": 5,
        "keepalives_interval": 2,
        "tcp_user_timeout": 15_000,
        **DATABASES["default"].get("OPTIONS", {}),
    }

CONSOLE_MIDDLEWARE = [
    "sandboxes.console.guard.Guard",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
# The admin looks for that middleware in MIDDLEWARE, where the API would pay for it.
SILENCED_SYSTEM_CHECKS = ["admin.E408", "admin.E409", "admin.E410"]
STATIC_URL = "/console/static/"
SESSION_COOKIE_NAME = "aenv_session"
CSRF_COOKIE_NAME = "aenv_csrf"
SESSION_COOKIE_PATH = CSRF_COOKIE_PATH = "/console"
CSRF_COOKIE_HTTPONLY = True
CSRF_FAILURE_VIEW = "sandboxes.console.views.entry.forged"
MESSAGE_STORAGE = "django.contrib.messages.storage.session.SessionStorage"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator", "OPTIONS": {"min_length": 10}},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [Path(__file__).parents[1] / "sandboxes" / "console" / "html"],
        "APP_DIRS": True,
        "OPTIONS": {
            "builtins": ["sandboxes.console.tags", "sandboxes.console.views.runs.filters"],
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    }
]

TEMPLATE_BACKEND = "sandboxes.build_backend.Backend"

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["sandboxes.api.authentication.ApiKeyAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": [],
    "DEFAULT_PARSER_CLASSES": ["aenv_site.web.parsing.JsonParser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "aenv_site.web.parsing.AlwaysJson",
    "DEFAULT_METADATA_CLASS": None,
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    "EXCEPTION_HANDLER": "aenv_site.web.errors.handle_exception",
    "UNAUTHENTICATED_USER": None,
}
SPECTACULAR_SETTINGS = {
    "TITLE": "aenv",
    "DESCRIPTION": "The control plane of aenv, compatible with E2B's.",
    "VERSION": "1",
    "OAS_VERSION": "3.1.0",
    "SERVE_INCLUDE_SCHEMA": False,
    "COMPONENT_SPLIT_REQUEST": True,
    # Choices stay where they are used, so that none needs a name.
    "POSTPROCESSING_HOOKS": [],
}

CELERY_BROKER_URL = env.text("AENV_BROKER_URL", "filesystem://")
if CELERY_BROKER_URL == "filesystem://":
    CELERY_BROKER_TRANSPORT = "aenv_site.workers.broker:Transport"
    CELERY_BROKER_TRANSPORT_OPTIONS = {"folder": str(AENV_DATA_DIR / "broker"), "polling_interval": 0.25}
else:
    CELERY_BROKER_TRANSPORT_OPTIONS = {"socket_connect_timeout": 2, "socket_timeout": 10, "max_retries": 1}
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
# No task is acknowledged late, so this cancels none. Without it Celery warns at each reconnection.
CELERY_WORKER_CANCEL_LONG_RUNNING_TASKS_ON_CONNECTION_LOSS = True
CELERY_IMPORTS = ["aenv_site.workers.collection"]
# Otherwise Celery connects to the database anew for each task, which costs more than most tasks do.
CELERY_DB_REUSE_MAX = 10_000
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_ENABLE_REMOTE_CONTROL = False
CELERY_WORKER_HIJACK_ROOT_LOGGER = False
# Tasks mostly wait for nodes, so threads serve as well as processes in a fraction of the memory.
CELERY_WORKER_POOL = "threads"
CELERY_WORKER_CONCURRENCY = 16
# The schedule is fixed and its tasks are safe to repeat, so no file needs to remember when they ran.
CELERY_BEAT_SCHEDULER = "aenv_site.workers.schedule:SharedSchedule"
CELERY_BEAT_SCHEDULE: dict[str, dict[str, Any]] = {
    task: {"task": task, "schedule": every_s, "options": {"expires": every_s}}
    for task, every_s in {
        "sandboxes.tasks.reconcile": 5,
        "sandboxes.tasks.settle_lost": 3,
        "sandboxes.tasks.drain": 3,
        "sandboxes.tasks.take_checkpoints": 3,
        "sandboxes.tasks.clean_up": 10,
        "sandboxes.tasks.tidy_console": 30,
        "sandboxes.tasks.roll_up_usage": AENV_USAGE_INTERVAL_S,
        "sandboxes.tasks.prune_usage": 600,
        "sandboxes.tasks.prune_history": 600,
        "sandboxes.tasks.cost_runs": 5,
        "sandboxes.tasks.tidy_runs": 60,
        "templates_app.tasks.settle_builds": 5,
        "aenv_site.collection.collect_store": 900,
        "templates_app.tasks.tidy_builds": 600,
    }.items()
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"chosen": {"()": "aenv_common.logs.formatter", "log_format": env.log_format()}},
    # A 503 is a refusal that says why, or a health check doing its job.
    "filters": {"not_503": {"()": lambda: lambda record: getattr(record, "status_code", None) != 503}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "chosen", "filters": ["not_503"]}},
    "root": {"handlers": ["stderr"], "level": "INFO"},
    "loggers": {
        "celery": {"level": "WARNING"},
        "django": {"handlers": [], "level": "ERROR"},
        "kombu": {"level": "ERROR"},
        "httpx": {"level": "WARNING"},
    },
}
