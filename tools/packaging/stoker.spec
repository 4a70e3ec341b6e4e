# rpmbuild -tb on the source tarball of `tools/package source`. On RHEL 9, meson and xxhash-devel are in
# CodeReady Builder, and metis-devel is in EPEL.
%bcond_with metis
%bcond_with mpi

# RHEL 9's own python3 is too old for the Python package.
%if 0%{?rhel} == 9
%global python python3.11
%else
%global python python3
%endif
%global python_dir %(%{python} -Ic 'import sys; print("%{_prefix}/lib/python%%d.%%d/site-packages" %% sys.version_info[:2])')

Name:           stoker
Version:        0.1.0
Release:        1%{?dist}
Summary:        Cache and prefetch ML data from shared storage
License:        Unspecified
Source0:        stoker-%{version}.tar.gz

BuildRequires:  gcc meson %{python}
BuildRequires:  pkgconfig(fuse3) >= 3.10 pkgconfig(glib-2.0) >= 2.68 pkgconfig(jansson) pkgconfig(libxxhash)
BuildRequires:  pkgconfig(libcurl) pkgconfig(libzstd) pkgconfig(sqlite3) pkgconfig(zlib)
%if %{with metis}
BuildRequires:  metis-devel
%endif
%if %{with mpi}
BuildRequires:  openmpi-devel
%endif
Requires:       fuse3
# It is loaded only for a bucket, so rpmbuild does not find it. libcurl-minimal will do.
Recommends:     libcurl%{?_isa} ca-certificates
Recommends:     %{python}-numpy

%description
Stoker mounts a directory that lives on slow shared storage, and serves it from
this node's memory and disk. It comes with systemd units, a mount helper, the
libstoker library and its Python package.

%prep
%setup -q

%build
%{?set_build_flags}
%if %{with mpi}
%{?_openmpi_load}
%endif
meson setup build --buildtype plain --prefix %{_prefix} --libdir %{_libdir} --sbindir %{_sbindir} \
  -Dpython.purelibdir=%{python_dir} -Ds3=enabled \
  -Dmetis=%{?with_metis:enabled}%{!?with_metis:disabled} -Dmpi=%{?with_mpi:enabled}%{!?with_mpi:disabled}
meson compile -C build %{?_smp_mflags}

%install
meson install -C build --no-rebuild --destdir %{buildroot}
mkdir -p %{buildroot}%{_sysconfdir}/stoker

# After an upgrade, running mounts move to the new program. One that cannot goes on with the old.
%post
/sbin/ldconfig
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  [ "$1" = 1 ] || systemctl reload 'stoker@*.service' || :
fi

# Stopping a mount drains its writes. Cache directories are never removed.
%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
  systemctl stop 'stoker-flush@*.service' 'stoker-share@*.service' 'stoker@*.service' || :
fi

%postun -p /sbin/ldconfig

%files
%dir %{_sysconfdir}/stoker
%{_bindir}/stoker*
%{_sbindir}/mount.stoker
%{_includedir}/stoker*.h
%{_libdir}/libstoker*.so*
%{_libdir}/pkgconfig/stoker*.pc
%{python_dir}/stoker
%{_prefix}/lib/systemd/*/stoker*.service
%{_datadir}/bash-completion/completions/stoker*
%{_datadir}/zsh/site-functions/_stoker
%{_datadir}/stoker
%doc %{_datadir}/doc/stoker
%{_mandir}/man?/*stoker*
