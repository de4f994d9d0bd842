FROM e2bdev/base
RUN echo 10 2 33 > /srv/numbers.txt
