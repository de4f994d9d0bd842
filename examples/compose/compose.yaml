services:
  main:
    build:
      context: app
      args:
        BASE: &postgres ${POSTGRES_IMAGE:-postgres:17}
    environment: {PGHOST: db, PGUSER: postgres, PGPASSWORD: example}
    depends_on:
      db: {condition: service_healthy}
      cache: {condition: service_healthy}

  db:
    image: *postgres
    environment:
      POSTGRES_PASSWORD: example
      # Otherwise it trusts 127.0.0.1, which on gVisor every service can reach.
      POSTGRES_INITDB_ARGS: --auth-host=scram-sha-256
    expose: [5432]
    volumes:
      - rows:/var/lib/postgresql/data
      - ./init.sql:/docker-entrypoint-initdb.d/init.sql:ro
    healthcheck: &health
      test: pg_isready --host localhost
      start_period: 5m

  cache:
    image: ${REDIS_IMAGE:-redis:8}
    expose: [6379]
    healthcheck:
      <<: *health
      test: [CMD, redis-cli, ping]

volumes:
  rows:
