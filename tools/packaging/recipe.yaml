# rattler-build build --recipe tools/packaging/recipe.yaml -c conda-forge
# Mounts take the system's fusermount3, since only that one is setuid.
package:
  name: stoker
  version: 0.1.0

source:
  path: ../..

build:
  number: 0
  skip: not linux
  script:
    - meson setup build-conda --prefix "$PREFIX" --libdir lib -Dpython.purelibdir="$SP_DIR" -Dmetis=enabled -Dmpi=disabled -Ds3=enabled
    - meson install -C build-conda --strip

requirements:
  build:
    - ${{ compiler('c') }}
    - sysroot_${{ target_platform }} 2.34.*
    - meson
    - ninja
    - pkg-config
  host:
    - python >=3.10
    - glib
    - jansson
    - libcurl
    - libfuse3
    - libsqlite
    - metis 5.1.*
    - xxhash
    - zlib
    - zstd
  run:
    - python
    - numpy
    - ca-certificates
    - libcurl

tests:
  - script:
      - stoker --version
      - python -c "import numpy, stoker; stoker.Store('store').persist(dict(x=numpy.arange(5)))"
      - stoker verify store

about:
  summary: Cache and prefetch ML data from shared storage
