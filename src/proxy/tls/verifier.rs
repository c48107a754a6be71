//! Verifies a server's certificate, in two more cases than the usual rules accept.

use std::sync::Arc;

use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
};

#[derive(Debug)]
pub struct Verifier {
    pub usual: Arc<WebPkiServerVerifier>,
    /// The certificates in `upstream_ca`.
    pub trusted: Vec<CertificateDer<'static>>,
    /// The name in `upstream`. A managed cluster lists its nodes by IP address, and gives each a
    /// certificate for this name alone.
    pub upstream_name: Option<ServerName<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verify = |name| self.usual.verify_server_cert(certificate, chain, name, ocsp, now);
        verify(name).or_else(|error| match (&error, &self.upstream_name) {
            // `openssl req -x509` marks its certificate as a CA's, which the usual rules refuse for
            // a server once they have checked its dates. Its owner could sign for any name anyway.
            (Error::InvalidCertificate(CertificateError::Other(_)), _)
                if self.trusted.contains(certificate) =>
            {
                Ok(ServerCertVerified::assertion())
            }
            (_, Some(upstream_name)) => verify(upstream_name).map_err(|_| error),
            (_, None) => Err(error),
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
