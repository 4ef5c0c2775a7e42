FROM python:3.12 AS build
COPY . /src
RUN python -m venv /opt/draftline && /opt/draftline/bin/pip install --no-cache-dir '/src[server]'

FROM python:3.12-slim
COPY --from=build /opt/draftline /opt/draftline
RUN useradd --create-home draftline && install -d -o draftline /home/draftline/.cache
USER draftline
ENV PATH=/opt/draftline/bin:$PATH DRAFTLINE_HOST=0.0.0.0
VOLUME /home/draftline/.cache
EXPOSE 8000
ENTRYPOINT ["draftline", "serve"]
