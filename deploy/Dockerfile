# From the checkout's root:
#   docker build -f deploy/Dockerfile --target cpu -t longstride:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t longstride:cuda .

FROM python:3.12-bookworm AS wheel
WORKDIR /source
COPY pyproject.toml constraints.txt CMakeLists.txt README.md LICENSE ./
COPY csrc csrc
COPY src src
RUN pip install --constraint constraints.txt scikit-build-core nanobind cmake ninja \
 && pip wheel --no-deps --no-build-isolation --wheel-dir /wheels .


FROM python:3.12-slim-bookworm AS base
# Models and compiled kernels are cached in the home folder, so one volume keeps them all.
RUN useradd --uid 10001 --create-home --home-dir /data longstride
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/constraints.txt
COPY constraints.txt /constraints.txt
EXPOSE 30000
HEALTHCHECK --start-period=30m --timeout=10s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:30000/health')"]
ENTRYPOINT ["longstride"]


# PyPI's torch includes CUDA and Triton, and the host supplies the driver. Triton compiles its launchers with gcc.
FROM base AS cuda
RUN apt-get update \
 && apt-get install --yes --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*
RUN pip install torch
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install "$(ls /wheels/*.whl)[otel]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001


FROM base AS cpu
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install "$(ls /wheels/*.whl)[otel]"
USER 10001
