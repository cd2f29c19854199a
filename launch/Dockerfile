# The worker image of launch/gke.sh, which supplies the build context and PYTHON_VERSION.
ARG PYTHON_VERSION
FROM python:${PYTHON_VERSION}
ENV PYTHONUNBUFFERED=1
WORKDIR /incantation
# The dependencies have their own layer, so a change to the code does not install them again.
COPY requirements.txt .python-version ./
COPY launch/tpu_worker.sh launch/
RUN bash launch/tpu_worker.sh -c pass
COPY . .
