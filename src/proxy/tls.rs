//! TLS towards clients and towards the upstream, with certificates that can change on disk.

use std::{fs, io, path::Path, sync::Arc};

use anyhow::{Context as _, ensure};
use arc_swap::ArcSwap;
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{
        ClientConfig, RootCertStore, ServerConfig as TlsServerConfig,
        crypto::{CryptoProvider, ring},
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
        server::WebPkiClientVerifier,
    },
};

use super::stream::Stream;
use crate::{
    config::{EndpointConfig, TlsConfig, TlsIdentity},
    guard::fingerprint,
};

pub struct Tls {
    config: TlsConfig,
    dials: bool,
    loaded: ArcSwap<Loaded>,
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
        let (config, dials) = (endpoint.tls.clone(), endpoint.dials_tls());
        let loaded = ArcSwap::from_pointee(Loaded::read(&config, dials)?);
        Ok(Self { config, dials, loaded })
    }

    /// Loads the files again if they have changed. Bad files leave the old certificates in use.
    pub fn reload_if_changed(&self) -> Option<anyhow::Result<()>> {
        let (old, fingerprint) = (self.loaded.load(), fingerprint_files(&self.config));
        (fingerprint != old.fingerprint).then(|| {
            self.loaded.store(Arc::new(Loaded { fingerprint, ..Loaded::clone(&old) }));
            Loaded::read(&self.config, self.dials).map(|new| self.loaded.store(Arc::new(new)))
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
        Ok(Stream::tls(Box::pin(connector.connect(name, stream)).await?.into()))
    }
}

impl Loaded {
    fn read(config: &TlsConfig, dials: bool) -> anyhow::Result<Self> {
        Ok(Self {
            fingerprint: fingerprint_files(config),
            acceptor: config
                .identity
                .as_ref()
                .map(|identity| acceptor(identity, config))
                .transpose()?,
            connector: dials.then(|| connector(config)).transpose()?,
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

fn connector(config: &TlsConfig) -> anyhow::Result<TlsConnector> {
    let trusted = match &config.upstream_ca {
        Some(ca) => certificates(ca)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots(trusted));
    let client = match &config.upstream_identity {
        Some(identity) => {
            with_identity(identity, |chain, key| builder.with_client_auth_cert(chain, key))?
        }
        None => builder.with_no_client_auth(),
    };
    Ok(Arc::new(client).into())
}

fn with_identity<T>(
    TlsIdentity { cert, key }: &TlsIdentity,
    install: impl FnOnce(
        Vec<CertificateDer<'static>>,
        PrivateKeyDer<'static>,
    ) -> Result<T, tokio_rustls::rustls::Error>,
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
