# EXTRA=serve has the engine and torch. EXTRA=gateway is a fraction of the size, for upstream backends alone.
FROM python:3.12-slim AS build
ARG EXTRA=serve
COPY . /source
RUN python -m venv /opt/kvgate && /opt/kvgate/bin/pip install --no-cache-dir "/source[${EXTRA}]"

FROM python:3.12-slim
ARG EXTRA=serve
# Triton builds its GPU launcher with a C compiler. A new volume takes the home folder's mode, and Prometheus reads one.
RUN if [ "$EXTRA" = serve ]; then \
        apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*; \
    fi \
    && useradd --uid 10001 --create-home --home-dir /var/lib/kvgate kvgate \
    && chmod 755 /var/lib/kvgate
COPY --from=build /opt/kvgate /opt/kvgate
# Models, quantized weights, compiled kernels and daily usage all land under the home folder, so one volume keeps them.
ENV PATH=/opt/kvgate/bin:$PATH HOME=/var/lib/kvgate
USER 10001
WORKDIR /var/lib/kvgate
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health', timeout=5)"]
ENTRYPOINT ["kvgate"]
CMD ["serve", "/etc/kvgate/contract.yaml", "--host", "0.0.0.0"]
