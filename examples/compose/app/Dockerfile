# Any image with bash and psql will do.
ARG BASE
FROM $BASE
COPY --chmod=755 serve ask /usr/local/bin/
CMD ["serve"]
HEALTHCHECK --start-period=5m CMD test -p /dev/shm/answers
