# In the root of a clone: docker build -f deploy/Dockerfile -t engine .
# docs/deploying.md has the arguments for other hardware.

# Not the slim image: Triton calls a C compiler at run time, and the native platform needs g++.
FROM python:3.12-bookworm

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore

# torch comes first, so that the index chooses its build and its layer outlasts a change of code.
ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX_URL=https://pypi.org/simple
RUN pip install "torch==${TORCH_VERSION}" --index-url "${TORCH_INDEX_URL}"

# By path: these distributions are not on PyPI, where anyone could take their names.
ARG PLUGINS="./plugins/engine-triton ./plugins/engine-cuda"
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY core/engine core/engine
COPY plugins plugins
# The link is for Helm charts whose command is `vllm serve`.
# hadolint ignore=SC2086
RUN pip install ".[images]" ${PLUGINS} \
    && ln -s engine /usr/local/bin/vllm \
    && useradd --uid 1000 --create-home --home-dir /cache engine

# Downloads and compiled kernels go beneath the home folder, so one volume keeps them all.
ENV HOME=/cache
USER 1000
WORKDIR /cache
EXPOSE 8000
ENTRYPOINT ["engine"]
CMD ["doctor"]
