//! TLS on either side, against a real server's OpenSSL.

use std::{
    fs,
    io::{self, Read, Write},
    net::TcpStream,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tokio_rustls::rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::support::*;

#[test]
fn the_upstreams_name_and_chain_are_verified() {
    let (ca, stranger) = (Authority::new("ca"), Authority::new("stranger"));
    let (server, port) = tls_server(&ca, &["tls-auth-clients no"]);
    let through = |host: &str, config: &str| {
        let proxy = Proxy::launch(config, &["--upstream", &format!("rediss://{host}:{port}")]);
        proxy.call("INCR a")
    };
    let trusting = |ca: &Authority| format!("[tls]\nupstream_ca = {:?}", ca.path());
    assert!(through("localhost", "").contains("UnknownIssuer"));
    assert!(through("localhost", &trusting(&stranger)).contains("UnknownIssuer"));
    assert!(through("127.0.0.1", &trusting(&ca)).contains("not valid for name"));
    assert_eq!(server.calls("incr"), 0);
    assert_eq!(through("localhost", &trusting(&ca)), ":1¶");
}

#[test]
fn a_cap_lets_more_clients_in_than_a_server_with_tls_would() {
    let ca = Authority::new("ca");
    let (_server, port) = tls_server(&ca, &["tls-auth-clients no", "maxclients 8"]);
    let config =
        format!("[limits]\nupstream_connections = 4\n[tls]\nupstream_ca = {:?}", ca.path());
    let proxy = Proxy::launch(&config, &["--upstream", &format!("rediss://localhost:{port}")]);
    let mut clients = Vec::new();
    for count in 1..=40 {
        clients.push(proxy.connect());
        assert_eq!(clients[count - 1].call("INCR n"), format!(":{count}¶"));
    }
    assert!(clients.iter_mut().all(|client| client.call("GET n") == "$2¶40¶"));
}

#[test]
fn the_upstream_can_require_a_certificate() {
    let ca = Authority::new("ca");
    let (server, port) = tls_server(&ca, &[]);
    let (upstream, trust) =
        (format!("rediss://localhost:{port}"), format!("[tls]\nupstream_ca = {:?}\n", ca.path()));
    let anonymous = Proxy::launch(&trust, &["--upstream", &upstream]);
    anonymous.logged("does not answer yet");
    assert_ne!(anonymous.connect().try_call("INCR a").as_deref(), Some(":1¶"));
    assert_eq!(server.calls("incr"), 0);
    let known = Proxy::launch(
        &(trust + &ca.issue("proxy").settings("upstream_")),
        &["--upstream", &upstream],
    );
    assert_eq!(known.call("INCR a"), ":1¶");
}

#[test]
fn the_proxy_can_require_a_certificate() {
    let (ca, stranger) = (Authority::new("ca"), Authority::new("stranger"));
    let (server, proxy) =
        start(&format!("[tls]\nclient_ca = {:?}\n{}", ca.path(), ca.issue("proxy").settings("")));
    assert!(ping(&mut ca.connect(&proxy.address, None)).is_err());
    assert!(ping(&mut ca.connect(&proxy.address, Some(&stranger.issue("app")))).is_err());
    assert!(!proxy.connect().send(&["PING"]).rest().contains("PONG"));
    assert_eq!(server.calls("ping"), 0);
    ping(&mut ca.connect(&proxy.address, Some(&ca.issue("app")))).unwrap();
}

#[test]
fn certificates_reload_and_a_bad_file_keeps_the_old_ones() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let (served, next) = (old.issue("proxy"), new.issue("proxy"));
    let (_server, proxy) = start(&format!("[tls]\n{}", served.settings("")));
    let mut old_client = old.connect(&proxy.address, None);
    ping(&mut old_client).unwrap();

    fs::write(&served.cert, "-----BEGIN CERTIFICATE-----\nhalf written").unwrap();
    proxy.logged("keeping the old certificates: cannot read");
    fs::copy(&next.cert, &served.cert).unwrap();
    proxy.logged("keeping the old certificates: cannot use");
    ping(&mut old.connect(&proxy.address, None)).unwrap();

    fs::copy(&next.key, &served.key).unwrap();
    proxy.logged("reloaded the certificates");
    ping(&mut new.connect(&proxy.address, None)).unwrap();
    assert!(ping(&mut old.connect(&proxy.address, None)).is_err());
    ping(&mut old_client).unwrap();
}

#[test]
fn a_large_pipeline_survives_a_reader_that_waits() {
    let ca = Authority::new("ca");
    let (server, port) = tls_server(&ca, &["tls-auth-clients no"]);
    let config =
        format!("[tls]\nupstream_ca = {:?}\n{}", ca.path(), ca.issue("proxy").settings(""));
    let proxy = Proxy::launch(&config, &["--upstream", &format!("rediss://localhost:{port}")]);
    let (mut client, mut expected) = (ca.connect(&proxy.address, None), String::new());
    // With values of 40 KB, Redis 8.8 may fail its own TLS write to a reader that waits.
    for number in 0..6000 {
        let value = format!("{number:08}").repeat(500);
        client.write_all(&redis::cmd("ECHO").arg(&value).get_packed_command()).unwrap();
        expected += &format!("${}\r\n{value}\r\n", value.len());
    }
    client.write_all(&encode(&["QUIT"])).unwrap();
    client.flush().unwrap();
    eventually("every request has arrived", || server.calls("echo") == 6000);
    let mut replies = String::new();
    client.read_to_string(&mut replies).unwrap();
    assert!(replies == expected + "+OK\r\n", "{} bytes came", replies.len());
}

#[test]
fn lanes_are_shared_over_tls() {
    let ca = Authority::new("ca");
    let (server, port) = tls_server(&ca, &["tls-auth-clients no"]);
    let config =
        format!("[tls]\nupstream_ca = {:?}\n{}", ca.path(), ca.issue("proxy").settings(""));
    let proxy = Proxy::launch(&config, &["--upstream", &format!("rediss://localhost:{port}")]);
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = SetOnDrop(&done);
        for id in 0..4 {
            server.call(&format!("SET key:{id} {id}"));
            let (mut client, done) = (ca.connect(&proxy.address, None), &done);
            scope.spawn(move || {
                while !done.load(Relaxed) {
                    expect(&mut client, &format!("GET key:{id}"), &format!("$1\r\n{id}\r\n"))
                        .unwrap();
                }
            });
        }
        eventually("a lane carries reads", || {
            let clients = server.call("CLIENT LIST");
            clients
                .lines()
                .any(|line| line.contains("name=respguard-lane") && line.contains("cmd=get"))
        });
    });
}

#[test]
fn a_cluster_is_reached_on_its_tls_ports() {
    let ca = Authority::new("ca");
    let (node, port) = tls_server(&ca, &["cluster-enabled yes", "tls-cluster yes"]);
    node.call("CLUSTER ADDSLOTS 0");
    let config = format!(
        "[cluster]\nports = '{}'\n[tls]\nupstream_ca = {:?}\n{}",
        free_ports(50),
        ca.path(),
        ca.issue("proxy").settings("upstream_")
    );
    let proxy = Proxy::launch(&config, &["--upstream", &format!("rediss://localhost:{port}")]);
    proxy.logged(&format!("leads to node localhost:{port}"));
    let nodes = proxy.call("CLUSTER NODES");
    let address = nodes.split([' ', '@']).nth(1).unwrap();
    assert_eq!(Wire::connect(address).call("CLUSTER MYID"), node.call("CLUSTER MYID"));
}

#[test]
fn cluster_nodes_may_have_the_upstreams_name_alone() {
    let ca = Authority::new("ca");
    let settings = ["cluster-enabled yes", "tls-cluster yes", "cluster-announce-ip 127.0.0.1"];
    let (node, port) = tls_server(&ca, &[&settings[..], &["tls-auth-clients no"]].concat());
    node.call("CLUSTER ADDSLOTS 0");
    let config =
        format!("[cluster]\nports = '{}'\n[tls]\nupstream_ca = {:?}", free_ports(50), ca.path());
    let proxy = Proxy::launch(&config, &["--upstream", &format!("rediss://localhost:{port}")]);
    proxy.logged(&format!("leads to node 127.0.0.1:{port}"));
    let nodes = proxy.call("CLUSTER NODES");
    let address = nodes.split([' ', '@']).nth(1).unwrap();
    assert_eq!(Wire::connect(address).call("CLUSTER MYID"), node.call("CLUSTER MYID"));
}

/// `openssl req -x509` makes such a certificate: marked as a CA's, and with no alternative name.
#[test]
fn a_self_signed_certificate_can_be_the_upstreams_ca() {
    let self_signed = |last_year| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        Authority::with(params)
    };
    let through = |served: &Authority, trusted: &Authority| {
        let key = served.folder.path().join("ca.key");
        fs::write(&key, served.issuer.key().serialize_pem()).unwrap();
        let files = format!("tls-cert-file {:?}\ntls-key-file {key:?}", served.path());
        let (_server, port) = tls_server(served, &[&files, "tls-auth-clients no"]);
        let config = format!("[tls]\nupstream_ca = {:?}", trusted.path());
        Proxy::launch(&config, &["--upstream", &format!("rediss://localhost:{port}")]).call("PING")
    };
    let (valid, other) = (self_signed(2999), self_signed(2999));
    assert_eq!(through(&valid, &valid), "+PONG¶");
    assert!(through(&valid, &other).contains("Set `upstream_ca`"));
    // Valkey does not start with an expired certificate.
    if !Server::binary().ends_with("valkey-server") {
        let expired = self_signed(2020);
        assert!(through(&expired, &expired).contains("expired"));
    }
}

type TlsClient = StreamOwned<ClientConnection, TcpStream>;

/// A private CA.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

pub struct Identity {
    cert: PathBuf,
    key: PathBuf,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self::with(params)
    }

    fn with(params: CertificateParams) -> Self {
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { issuer, folder: tempfile::tempdir().unwrap() };
        fs::write(authority.path(), authority.issuer.pem()).unwrap();
        authority
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("ca.pem")
    }

    /// A certificate for `localhost`, whose common name is `holder`.
    pub fn issue(&self, holder: &str) -> Identity {
        let [cert, key] =
            ["crt", "key"].map(|kind| self.folder.path().join(format!("{holder}.{kind}")));
        let (mut params, pair) =
            (CertificateParams::new(["localhost".into()]).unwrap(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, holder);
        fs::write(&cert, params.signed_by(&pair, &self.issuer).unwrap().pem()).unwrap();
        fs::write(&key, pair.serialize_pem()).unwrap();
        Identity { cert, key }
    }

    /// A client that trusts this CA alone.
    pub fn connect(&self, address: &str, identity: Option<&Identity>) -> TlsClient {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        #[expect(deprecated, reason = "there is only one provider")]
        let builder = ClientConfig::builder().with_root_certificates(roots);
        let config = match identity {
            Some(Identity { cert, key }) => {
                let chain = vec![CertificateDer::from_pem_file(cert).unwrap()];
                builder
                    .with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(key).unwrap())
                    .unwrap()
            }
            None => builder.with_no_client_auth(),
        };
        let connection = ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap());
        StreamOwned::new(connection.unwrap(), Wire::connect(address).socket.into())
    }
}

impl Identity {
    /// Lines for `[tls]`.
    pub fn settings(&self, prefix: &str) -> String {
        format!("{prefix}cert = {:?}\n{prefix}key = {:?}\n", self.cert, self.key)
    }
}

/// Returns its TLS port too. The plain one is for the test's own commands.
pub fn tls_server(ca: &Authority, more: &[&str]) -> (Server, u16) {
    let (Identity { cert, key }, port) = (ca.issue("server"), free_port());
    let config = format!(
        "tls-port {port}\ntls-cert-file {cert:?}\ntls-key-file {key:?}\ntls-ca-cert-file {:?}",
        ca.path()
    );
    (Server::start(&[&[&*config], more].concat()), port)
}

fn ping(client: &mut TlsClient) -> io::Result<()> {
    expect(client, "PING", "+PONG\r\n")
}

fn expect(client: &mut TlsClient, line: &str, expected: &str) -> io::Result<()> {
    let mut reply = vec![0; expected.len()];
    client.write_all(&encode(&[line]))?;
    client.read_exact(&mut reply)?;
    assert_eq!(show(&reply), show(expected.as_bytes()));
    Ok(())
}
