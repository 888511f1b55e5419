use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
};

use futures::StreamExt;
use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DnType, DnValue, ExtendedKeyUsagePurpose, GeneralSubtree,
    IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::pki_types::{CertificateDer, UnixTime, pem::PemObject};
use shipshape_transport::{ClientConfig, HUB_TLS_NAME, fingerprints, verify_hub};
use tempfile::TempDir;

use super::*;

const DAY: Duration = Duration::from_secs(86_400);

struct Scene {
    data_dir: TempDir,
    authority: Arc<Authority>,
}

impl Scene {
    fn new() -> Self {
        Self::in_folder(tempfile::tempdir().unwrap())
    }

    fn in_folder(data_dir: TempDir) -> Self {
        let authority = Arc::new(Authority::open(data_dir.path(), None, DAY).unwrap());
        Self { data_dir, authority }
    }

    fn folder(&self) -> &CaFolder {
        &self.authority.folder
    }

    /// Adds a CA and makes it the active one.
    fn rotate(&self, own: Option<&CaFolder>) -> [u8; 32] {
        let number = self.authority.trust().active + 1;
        let fingerprint = self.folder().add(number, own).unwrap();
        self.authority.reload();
        self.authority.advance(number, &fingerprint, 1);
        assert_eq!(self.authority.fingerprint(), fingerprint);
        fingerprint
    }

    fn retire(&self) {
        let active = self.authority.trust().active;
        self.authority.advance(active, &self.authority.fingerprint(), active);
        self.authority.reload();
    }

    fn certificates(&self) -> ServerCertificates {
        self.authority.certify_server(&self.authority.trust(), &[HUB_TLS_NAME.into()]).unwrap()
    }

    fn is_accepted_by(&self, pinned: [u8; 32]) -> bool {
        leads_to(&self.certificates().for_followers.cert, pinned)
    }

    /// Makes the folder look like a mounted Secret.
    fn mount(&self) {
        fs::create_dir(self.folder().path().join("..data")).unwrap();
    }

    fn lose(&self, number: usize) {
        fs::remove_file(self.folder().certificate_path(number)).unwrap();
        fs::remove_file(self.folder().key_path(number)).unwrap();
    }
}

fn leads_to(chain: &[CertificateDer<'_>], pinned: [u8; 32]) -> bool {
    verify_hub(&chain[0], &chain[1..], pinned, UnixTime::now()).is_ok()
}

/// A folder with a user's own CA, whose name has a type of string that rcgen would not choose.
fn own_ca(change: impl FnOnce(&mut CertificateParams)) -> (TempDir, CaFolder) {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, DnValue::PrintableString("Example CA".try_into().unwrap()));
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    change(&mut params);
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).unwrap();
    let temporary = tempfile::tempdir().unwrap();
    let folder = CaFolder::new(temporary.path().into());
    let from_windows = |pem: String| format!("\u{feff}{}", pem.replace('\n', "\r\n"));
    fs::write(folder.certificate_path(1), from_windows(params.self_signed(&key).unwrap().pem())).unwrap();
    fs::write(folder.key_path(1), from_windows(key.serialize_pem())).unwrap();
    (temporary, folder)
}

#[test]
fn the_released_ca_opens_and_leads_to_each_later_one() {
    let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/released/0.1.0");
    let data_dir = tempfile::tempdir().unwrap();
    fs::create_dir(data_dir.path().join("ca")).unwrap();
    for file in ["ca/tls.crt", "ca/tls.key"] {
        fs::copy(released.join(file), data_dir.path().join(file)).unwrap();
    }
    let scene = Scene::in_folder(data_dir);
    assert_eq!(scene.authority.trust().bundle(), ClientConfig::read(&released.join("admin.yaml")).unwrap().ca);

    let mut pins = vec![scene.authority.fingerprint()];
    for _ in 0..6 {
        pins.push(scene.rotate(None));
        scene.retire();
    }
    assert!(pins.iter().all(|pin| scene.is_accepted_by(*pin)));
}

#[test]
fn the_old_key_cannot_pass_for_the_hub_with_any_of_the_hubs_public_certificates() {
    let scene = Scene::new();
    let old = scene.authority.fingerprint();
    let mut forged = scene.certificates().for_followers.cert.clone();
    let new = scene.rotate(None);
    forged.extend(scene.authority.trust().chain_from_every_ca());
    assert!(leads_to(&forged, old));
    assert!(!leads_to(&forged, new));
}

#[test]
fn other_grpc_clients_are_served_by_the_old_ca_until_it_is_retired_and_their_bundle_has_both() {
    let scene = Scene::new();
    let old = scene.authority.fingerprint();
    let new = scene.rotate(None);
    let trust = scene.authority.trust();
    assert!(leads_to(&scene.certificates().for_others.cert, old));
    assert_eq!(trust.newer_bundle(&[old]).map(|bundle| fingerprints(&bundle)), Some(vec![new, old]));
    assert_eq!(trust.newer_bundle(&[new, old]), None);
    assert_eq!(trust.newer_bundle(&[new]), None, "a client that has dropped the old CA does not get it back");

    scene.retire();
    let trust = scene.authority.trust();
    assert!(leads_to(&scene.certificates().for_others.cert, new));
    assert_eq!(trust.newer_bundle(&[new, old]).map(|bundle| fingerprints(&bundle)), Some(vec![new]));
    assert_eq!(trust.newer_bundle(&[new]), None);
}

#[test]
fn a_ca_in_the_folder_is_trusted_at_once_but_neither_signs_nor_is_served_until_it_is_agreed_on() {
    let ahead = Scene::new();
    let behind = Authority::open(ahead.data_dir.path(), None, DAY).unwrap();
    let old = behind.fingerprint();
    let new = ahead.rotate(None);
    behind.reload();

    let key = KeyPair::generate().unwrap();
    let request = CertificateParams::default().serialize_request(&key).unwrap().pem().unwrap();
    let issued = ahead.authority.certify_agent("east", &AgentKey::from_csr(&request).unwrap()).unwrap();
    let certificate = CertificateDer::from_pem_slice(issued.pem.as_bytes()).unwrap();
    assert_eq!(behind.trust().issuer_of(&certificate, UnixTime::now()), Ok(2));
    assert_eq!(behind.trust().issuer_of_unexpired(&certificate), Ok(2));
    assert_eq!(behind.fingerprint(), old);
    assert_eq!(behind.trust().chain_from_every_ca().len(), 1);
    assert_eq!(behind.trust().newer_bundle(&[new, old]), None);
    assert!(Scene::new().authority.trust().issuer_of(&certificate, UnixTime::now()).is_err());
}

#[test]
fn adding_a_ca_again_keeps_the_first_and_a_key_that_a_crash_left_does_no_harm() {
    let scene = Scene::new();
    fs::write(scene.folder().key_path(2), "half of a key").unwrap();
    scene.authority.reload();
    assert_eq!(scene.authority.trust().trouble, None);
    let first = scene.folder().add(2, None).unwrap();
    assert_eq!(scene.rotate(None), first);
}

#[test]
fn a_users_own_ca_can_follow_and_be_followed() {
    let scene = Scene::new();
    let first = scene.authority.fingerprint();
    let (_kept, own) = own_ca(|_| {});
    let second = scene.folder().add(2, Some(&own)).unwrap();
    assert_eq!(scene.rotate(Some(&own)), second);
    scene.rotate(None);
    assert!(scene.is_accepted_by(first) && scene.is_accepted_by(second));
}

#[test]
fn the_root_above_an_intermediate_ca_is_neither_handed_out_nor_trusted() {
    let ca_params = |name: &str| {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
    };
    let root_key = KeyPair::generate().unwrap();
    let root = ca_params("Root").self_signed(&root_key).unwrap();
    let by_root = Issuer::new(ca_params("Root"), root_key);
    let key = KeyPair::generate().unwrap();
    let intermediate = ca_params("Intermediate").signed_by(&key, &by_root).unwrap();
    let (_kept, own) = own_ca(|_| {});
    fs::write(own.certificate_path(1), intermediate.pem() + &root.pem()).unwrap();
    fs::write(own.key_path(1), key.serialize_pem()).unwrap();

    let scene = Scene::new();
    let pinned = scene.rotate(Some(&own));
    scene.retire();
    assert_eq!(fs::read_to_string(scene.folder().certificate_path(2)).unwrap(), intermediate.pem());
    // The same holds for a file that was put there by hand.
    fs::copy(own.certificate_path(1), scene.folder().certificate_path(2)).unwrap();
    scene.authority.reload();
    assert_eq!(scene.authority.trust().bundle(), intermediate.pem());
    assert!(scene.is_accepted_by(pinned));

    let sibling = CertificateParams::new([HUB_TLS_NAME.into()]).unwrap();
    let sibling = sibling.signed_by(&KeyPair::generate().unwrap(), &by_root).unwrap();
    let chain = [sibling.der().clone(), intermediate.der().clone(), root.der().clone()];
    assert!(leads_to(&chain, shipshape_transport::sha256(root.der())));
    assert!(!leads_to(&chain, pinned));
    assert!(scene.authority.trust().issuer_of(sibling.der(), UnixTime::now()).is_err());
    assert!(scene.authority.trust().issuer_of_unexpired(sibling.der()).is_err());
}

#[test]
fn a_ca_that_would_cut_the_fleet_off_is_refused_with_its_cause() {
    let scene = Scene::new();
    let refusal = |own: &CaFolder| error_chain(&scene.folder().add(2, Some(own)).unwrap_err());
    // This admits the name that agents check, but not `localhost`, which the same certificate has.
    let internal = vec![GeneralSubtree::DnsName("shipshape.internal".into())];
    let constraints = NameConstraints { permitted_subtrees: internal, excluded_subtrees: vec![] };
    assert!(refusal(&own_ca(|params| params.name_constraints = Some(constraints)).1).contains("name constraints"));
    assert!(refusal(&own_ca(|params| params.key_usages = vec![KeyUsagePurpose::CrlSign]).1).contains("keyCertSign"));
    let for_clients = vec![ExtendedKeyUsagePurpose::ClientAuth];
    assert!(refusal(&own_ca(|params| params.extended_key_usages = for_clients).1).contains("serverAuth"));
    let mut unknown = CustomExtension::from_oid_content(&[1, 2, 3, 4], vec![5, 0]);
    unknown.set_criticality(true);
    assert!(refusal(&own_ca(|params| params.custom_extensions = vec![unknown]).1).contains("extension 1.2.3.4"));
    let nameless = rcgen::DistinguishedName::new();
    assert!(refusal(&own_ca(|params| params.distinguished_name = nameless).1).contains("subject is empty"));
    let tomorrow = time::OffsetDateTime::now_utc() + DAY;
    assert!(refusal(&own_ca(|params| params.not_before = tomorrow).1).contains("not valid before"));
    assert!(refusal(&own_ca(|params| params.not_after = tomorrow).1).contains("at least 30 more days"));
    assert!(refusal(&own_ca(|params| params.is_ca = IsCa::NoCa).1).contains("CA:TRUE"));
    assert!(refusal(&own_ca(|params| params.not_after = rcgen::date_time_ymd(2020, 1, 1)).1).contains("has expired"));
    assert!(refusal(scene.folder()).contains("has the key of CA 1"));
    let (_kept, mismatched) = own_ca(|_| {});
    fs::write(mismatched.key_path(1), KeyPair::generate().unwrap().serialize_pem()).unwrap();
    assert!(refusal(&mismatched).contains("tls.key: it is the key of another certificate"));
    assert_eq!(scene.folder().fingerprint(2).unwrap(), None);

    // Put there by hand, it is reported, and the hub goes on with the CA that it has.
    fs::copy(mismatched.certificate_path(1), scene.folder().certificate_path(2)).unwrap();
    fs::copy(mismatched.key_path(1), scene.folder().key_path(2)).unwrap();
    let trust = Scene::in_folder(scene.data_dir).authority.trust();
    assert_eq!(trust.cas().len(), 1);
    assert!(trust.trouble.as_ref().unwrap().contains("tls-2.key: it is the key of another"));
}

#[test]
fn a_folder_that_goes_back_in_time_is_mended_or_else_reported_and_the_replica_stays_where_it_was() {
    let scene = Scene::new();
    let new = scene.rotate(None);
    scene.lose(2);
    scene.authority.reload();
    assert_eq!(scene.folder().fingerprint(2).unwrap(), Some(new));
    assert_eq!(scene.authority.trust().trouble, None);

    scene.mount();
    scene.lose(2);
    scene.authority.reload();
    let trouble = scene.authority.trust().trouble.clone().unwrap();
    assert!(
        trouble.contains("tls-2.crt: it is missing") && trouble.contains("copy tls-2.key and tls-2.crt"),
        "{trouble}"
    );
    assert!(scene.is_accepted_by(new));

    let restarted = Scene::in_folder(scene.data_dir);
    restarted.authority.advance(2, &new, 1);
    assert!(restarted.authority.trust().is_left_behind);
}

#[test]
fn a_retirement_outlasts_the_database_and_the_retired_key_may_then_be_removed() {
    let scene = Scene::new();
    let old = scene.authority.fingerprint();
    let new = scene.rotate(None);
    scene.retire();
    fs::remove_file(scene.folder().key_path(1)).unwrap();
    let restarted = Scene::in_folder(scene.data_dir);
    restarted.authority.advance(1, &old, 1);
    assert!(restarted.authority.trust().is_retired(1));
    assert!(restarted.is_accepted_by(new) && !restarted.is_accepted_by(old));

    fs::remove_file(restarted.folder().path().join("tls.retired")).unwrap();
    let error = Authority::open(restarted.data_dir.path(), None, DAY).err().unwrap();
    assert!(error_chain(&error).contains("not marked as retired"));
}

#[test]
fn init_on_a_rotated_folder_keeps_its_cas_and_never_leads_admin_yaml_back() {
    let scene = Scene::new();
    let path = scene.data_dir.path().join("admin.yaml");
    let init = || {
        crate::init(scene.data_dir.path(), "https://hub").unwrap();
        fingerprints(&ClientConfig::read(&path).unwrap().ca)
    };
    let old = scene.authority.fingerprint();
    let new = scene.rotate(None);
    assert_eq!(init(), [old], "the hub may not have the new CA yet");
    crate::credentials::update_admin_ca(scene.data_dir.path(), &scene.authority.trust()).unwrap();
    assert_eq!(init(), [new, old]);
    scene.retire();
    fs::remove_file(&path).unwrap();
    assert_eq!(init(), [new]);
}

#[tokio::test]
async fn a_listener_serves_a_new_ca_with_no_restart() {
    let scene = Scene::new();
    let listener = shipshape_transport::listen(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).await.unwrap();
    let address = format!("https://{}", listener.local_addr().unwrap());
    let acceptor = crate::tls::acceptor(&scene.authority, Ipv4Addr::LOCALHOST.into(), &[]).unwrap();
    let _open = tokio::spawn(shipshape_transport::accept_tls(listener, acceptor).collect::<Vec<_>>());
    let connects = async |pinned: [u8; 32]| {
        shipshape_transport::connect(shipshape_transport::endpoint(&address, pinned, None).unwrap()).await.is_ok()
    };
    let old = scene.authority.fingerprint();
    let new = scene.folder().add(2, None).unwrap();
    assert!(connects(old).await && !connects(new).await);
    scene.rotate(None);
    assert!(connects(old).await && connects(new).await);
}

#[test]
fn the_hubs_own_keys_are_on_the_curve_that_keeps_handshakes_quick() {
    let scene = Scene::new();
    let trust = scene.authority.trust();
    let ca_key = KeyPair::from_pem(trust.active().files.key.as_ref().unwrap()).unwrap();
    assert_eq!(ca_key.algorithm(), &rcgen::PKCS_ECDSA_P256_SHA256);
    let server = scene.authority.certify_server(&trust, &[HUB_TLS_NAME.into()]).unwrap().for_followers;
    assert!(server.key.choose_scheme(&[rustls::SignatureScheme::ECDSA_NISTP256_SHA256]).is_some());
}
