//! TLS towards clients and towards the upstream, with certificates that can change on disk.

mod verifier;

use std::{fs, io, path::Path, sync::Arc};

use anyhow::{Context as _, ensure};
use arc_swap::ArcSwap;
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{
        CertificateError, ClientConfig, Error, RootCertStore, ServerConfig as TlsServerConfig,
        client::WebPkiServerVerifier,
        crypto::{CryptoProvider, ring},
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
        server::WebPkiClientVerifier,
    },
};

use self::verifier::Verifier;
use super::stream::Stream;
use crate::{
    config::{Address, EndpointConfig, FleetConfig, TlsConfig, TlsIdentity},
    guard::fingerprint,
};

pub struct Tls {
    endpoint: EndpointConfig,
    loaded: ArcSwap<Loaded>,
    /// The setting that names the CA to trust, for messages.
    ca_setting: &'static str,
}

#[derive(Clone)]
struct Loaded {
    acceptor: Option<TlsAcceptor>,
    connector: Option<TlsConnector>,
    /// Of the files as they were last tried, with success or not.
    fingerprint: u64,
}

impl Tls {
    pub fn load(endpoint: &EndpointConfig) -> anyhow::Result<Self> {
        let loaded = ArcSwap::from_pointee(Loaded::read(endpoint)?);
        Ok(Self { endpoint: endpoint.clone(), loaded, ca_setting: "`upstream_ca` under [tls]" })
    }

    pub fn for_fleet(FleetConfig { store, ca, .. }: &FleetConfig) -> anyhow::Result<Self> {
        let tls = TlsConfig { upstream_ca: ca.clone(), ..TlsConfig::default() };
        let endpoint = EndpointConfig { upstream: store.clone(), tls, ..EndpointConfig::default() };
        Ok(Self { ca_setting: "`ca` under [fleet]", ..Self::load(&endpoint)? })
    }

    /// Loads the files again if they have changed. Bad files leave the old certificates in use.
    pub fn reload_if_changed(&self) -> Option<anyhow::Result<()>> {
        let (old, fingerprint) = (self.loaded.load(), fingerprint_files(&self.endpoint.tls));
        (fingerprint != old.fingerprint).then(|| {
            self.loaded.store(Arc::new(Loaded { fingerprint, ..Loaded::clone(&old) }));
            Loaded::read(&self.endpoint).map(|new| self.loaded.store(Arc::new(new)))
        })
    }

    /// Does nothing unless clients are to use TLS.
    pub async fn accept(&self, stream: Stream) -> io::Result<Stream> {
        let Some(acceptor) = self.loaded.load().acceptor.clone() else { return Ok(stream) };
        Ok(Stream::tls(Box::pin(acceptor.accept(stream)).await?.into()))
    }

    pub async fn connect(&self, host: &str, stream: Stream) -> io::Result<Stream> {
        let connector = self
            .loaded
            .load()
            .connector
            .clone()
            .ok_or_else(|| io::Error::other("TLS is not configured"))?;
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        Ok(Stream::tls(
            Box::pin(connector.connect(name, stream))
                .await
                .map_err(|error| with_advice(error, self.ca_setting))?
                .into(),
        ))
    }
}

impl Loaded {
    fn read(endpoint: &EndpointConfig) -> anyhow::Result<Self> {
        let config = &endpoint.tls;
        Ok(Self {
            fingerprint: fingerprint_files(config),
            acceptor: config
                .identity
                .as_ref()
                .map(|identity| acceptor(identity, config))
                .transpose()?,
            connector: endpoint.dials_tls().then(|| connector(endpoint)).transpose()?,
        })
    }
}

fn acceptor(identity: &TlsIdentity, config: &TlsConfig) -> anyhow::Result<TlsAcceptor> {
    let verifier = match &config.client_ca {
        Some(ca) => WebPkiClientVerifier::builder_with_provider(
            Arc::new(roots(certificates(ca)?)),
            provider(),
        )
        .build()?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let builder = TlsServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier);
    Ok(Arc::new(with_identity(identity, |chain, key| builder.with_single_cert(chain, key))?).into())
}

fn connector(endpoint: &EndpointConfig) -> anyhow::Result<TlsConnector> {
    let (config, upstream) = (&endpoint.tls, &endpoint.upstream);
    let trusted = match &config.upstream_ca {
        Some(ca) => certificates(ca)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let usual =
        WebPkiServerVerifier::builder_with_provider(roots(trusted.clone()).into(), provider())
            .build()
            .context("no trusted certificate was found; set `upstream_ca` under [tls]")?;
    let upstream_name = match &upstream.address {
        Address::Tcp { host, .. } if upstream.tls => ServerName::try_from(host.clone()).ok(),
        _ => None,
    };
    let trusted = if config.upstream_ca.is_some() { trusted } else { Vec::new() };
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { usual, trusted, upstream_name }));
    let client = match &config.upstream_identity {
        Some(identity) => {
            with_identity(identity, |chain, key| builder.with_client_auth_cert(chain, key))?
        }
        None => builder.with_no_client_auth(),
    };
    Ok(Arc::new(client).into())
}

fn with_advice(error: io::Error, ca_setting: &str) -> io::Error {
    use CertificateError::{Other, UnknownIssuer};
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(Error::InvalidCertificate(UnknownIssuer | Other(_))) => io::Error::other(format!(
            "{error}. Set {ca_setting} to the certificate of the server's CA, or to \
             the server's own if it is self-signed"
        )),
        _ => error,
    }
}

fn with_identity<T>(
    TlsIdentity { cert, key }: &TlsIdentity,
    install: impl FnOnce(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) -> Result<T, Error>,
) -> anyhow::Result<T> {
    let private = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read a private key from {}", key.display()))?;
    install(certificates(cert)?, private)
        .with_context(|| format!("cannot use {} with {}", cert.display(), key.display()))
}

fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read certificates from {}", path.display()))?;
    ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(found)
}

#[expect(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds anywhere")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn roots(certificates: Vec<CertificateDer>) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    roots
}

fn fingerprint_files(config: &TlsConfig) -> u64 {
    let identities = config.identity.iter().chain(&config.upstream_identity);
    let paths = identities.flat_map(|identity| [&identity.cert, &identity.key]);
    let paths = paths.chain(&config.client_ca).chain(&config.upstream_ca);
    fingerprint(
        None,
        &paths.flat_map(|path| fs::read(path).unwrap_or_default()).collect::<Vec<_>>(),
    )
}
