FROM e2bdev/base
WORKDIR /app
COPY numbers.txt .
