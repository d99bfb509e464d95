use serde_json::json;

use super::*;
use crate::api::secret::decode_secret_text;

/// Simulates a chart: returns its objects, given a source of random values.
type Chart<'a> = &'a dyn Fn(&mut fastrand::Rng) -> Vec<Value>;

fn generate_password(rng: &mut fastrand::Rng) -> String {
    (0..16).map(|_| rng.alphanumeric()).collect()
}

fn build_secret(name: &str, data: Value) -> Value {
    let mut secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data});
    crate::api::secret::merge_string_data(&mut secret);
    secret
}

fn render_chart(chart: Chart, rng: &mut fastrand::Rng) -> RenderOutput {
    let mut output = RenderOutput {
        objects: chart(rng),
        ..RenderOutput::default()
    };
    output.detect_generated_fields(&chart(rng)).unwrap();
    output.identify_hashed_passwords(&crate::application::RenderRequest::default());
    serde_json::from_value(serde_json::to_value(output).unwrap()).unwrap()
}

struct SimulatedMember {
    rng: fastrand::Rng,
    values: MemberValues,
    objects: Vec<Value>,
    now: Timestamp,
}

impl SimulatedMember {
    fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            values: MemberValues::default(),
            objects: Vec::new(),
            now: Timestamp::UNIX_EPOCH,
        }
    }

    fn install_chart(&mut self, chart: Chart) -> Vec<Value> {
        let output = render_chart(chart, &mut self.rng);
        let substitute_objects = |values: &MemberValues| {
            let indices = 0..output.objects.len();
            indices
                .map(|index| output.substitute_object(index, values))
                .collect::<Option<Vec<_>>>()
        };
        if substitute_objects(&self.values).is_none()
            || output.has_outdated_values(&self.values)
            || (self.values.get_renewal_time()).is_some_and(|time| time <= self.now)
        {
            let fresh = render_chart(chart, &mut self.rng);
            self.values = output.collect_values(&self.values, &self.objects, &fresh, self.now);
        }
        assert!(!output.has_outdated_values(&self.values));
        self.objects = substitute_objects(&self.values).unwrap();
        self.objects.clone()
    }
}

fn build_database_chart(name: &str, host: &str) -> impl Fn(&mut fastrand::Rng) -> Vec<Value> {
    move |rng| {
        let password = generate_password(rng);
        let url = format!("postgres://app:{password}@{host}/app");
        let secret = build_secret(name, json!({"password": password, "url": url}));
        let checksum = hex::encode(Sha256::digest(secret.to_string()));
        let metadata = json!({"name": "web", "annotations": {"checksum/secret": checksum}});
        vec![
            secret,
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata}),
        ]
    }
}

fn get_text(objects: &[Value], key: &str) -> String {
    decode_secret_text(&objects[0], key).unwrap()
}

#[test]
fn upgrade_retains_tokens_and_updates_constant_text_and_checksums() {
    let mut member = SimulatedMember::new(1);
    let installed = member.install_chart(&build_database_chart("db", "old"));
    let password = get_text(&installed, "password");
    assert_eq!(
        member.install_chart(&build_database_chart("db", "old")),
        installed
    );

    let upgraded = member.install_chart(&build_database_chart("db", "new"));
    assert_eq!(
        get_text(&upgraded, "url"),
        format!("postgres://app:{password}@new/app")
    );
    assert_ne!(
        upgraded[1], installed[1],
        "the checksum must restart the pod"
    );
    assert_eq!(
        member.install_chart(&build_database_chart("db", "old")),
        installed
    );

    let renamed = member.install_chart(&build_database_chart("renamed", "old"));
    assert_eq!(renamed[0]["data"], installed[0]["data"]);
}

#[test]
fn members_share_no_value_with_each_other_or_the_sample() {
    let chart = build_database_chart("db", "host");
    let mut rng = fastrand::Rng::with_seed(2);
    let output = render_chart(&chart, &mut rng);
    let mut passwords = HashSet::from([get_text(&output.objects, "password")]);
    for _ in 0..3 {
        let values = output.collect_values(
            &MemberValues::default(),
            &[],
            &render_chart(&chart, &mut rng),
            Timestamp::UNIX_EPOCH,
        );
        let secret = output.substitute_object(0, &values).unwrap();
        assert!(passwords.insert(get_text(&[secret], "password")));
    }
    let placeholder = output.substitute_placeholders(0);
    assert_eq!(
        get_text(&[placeholder], "url"),
        "postgres://app:generated@host/app"
    );
}

#[test]
fn live_objects_supply_values_when_the_record_is_missing() {
    let mut member = SimulatedMember::new(3);
    let installed = member.install_chart(&build_database_chart("db", "old"));
    member.values = MemberValues::default();
    assert_eq!(
        member.install_chart(&build_database_chart("db", "old")),
        installed
    );
    member.values = MemberValues::default();
    let upgraded = member.install_chart(&build_database_chart("db", "new-host"));
    let password = get_text(&installed, "password");
    assert_eq!(
        get_text(&upgraded, "url"),
        format!("postgres://app:{password}@new-host/app")
    );
}

#[test]
fn new_fields_and_tokens_reuse_existing_values() {
    let mut member = SimulatedMember::new(4);
    let installed = member.install_chart(&|rng| {
        let config = format!("admin: {}\n", generate_password(rng));
        vec![build_secret("db", json!({"config": config}))]
    });
    let upgraded = member.install_chart(&|rng| {
        let [admin, reader] = [(); 2].map(|()| generate_password(rng));
        let config = format!("reader: {reader}\nadmin: {admin}\n");
        vec![build_secret(
            "db",
            json!({"config": config, "admin": admin, "reader": reader}),
        )]
    });
    let [admin, reader] = ["admin", "reader"].map(|key| get_text(&upgraded, key));
    assert_eq!(get_text(&installed, "config"), format!("admin: {admin}\n"));
    assert_eq!(
        get_text(&upgraded, "config"),
        format!("reader: {reader}\nadmin: {admin}\n")
    );
    assert_ne!(admin, reader);
}

#[test]
fn values_of_every_alphabet_are_stable() {
    let chart = |rng: &mut fastrand::Rng| {
        let ascii: String = (0..20).map(|_| rng.char(' '..='~')).collect();
        let bytes: Vec<u8> = (0..16).map(|_| rng.u8(..)).collect();
        let encoded = BASE64_STANDARD.encode(&bytes);
        let uuid = uuid::Uuid::from_u128(rng.u128(..)).to_string();
        let body = BASE64_STANDARD.encode(&bytes[..rng.usize(12..=16)]);
        let mut secret = build_secret(
            &format!("job-{}", generate_password(rng).to_lowercase()),
            json!({
                "ascii": ascii,
                "config": format!("key = \"{ascii}\"\nid = {uuid}\ntoken = {encoded}\n"),
                "tls.key": format!("-----BEGIN KEY-----\n{body}\n-----END KEY-----\n"),
            }),
        );
        secret["data"]["binary"] = encoded.into();
        secret["port"] = rng.u32(..).into();
        vec![secret]
    };
    for seed in 0..200 {
        let mut member = SimulatedMember::new(seed);
        let installed = member.install_chart(&chart);
        for _ in 0..3 {
            assert_eq!(member.install_chart(&chart), installed, "seed {seed}");
        }
    }
}

#[test]
fn reordered_items_are_not_generated_values() {
    let build_pod = |args: [&str; 2]| json!({"kind": "Pod", "metadata": {"name": "web"}, "args": args, "joined": args.join(",")});
    let mut output = RenderOutput {
        objects: vec![build_pod(["a", "b"])],
        ..RenderOutput::default()
    };
    output
        .detect_generated_fields(&[build_pod(["b", "a"])])
        .unwrap();
    assert!(!output.has_generated_values());
    assert!(
        output
            .detect_generated_fields(&[])
            .unwrap_err()
            .contains("different sets")
    );
}

#[test]
fn salted_hash_changes_only_with_its_password() {
    let build_chart = |password: &'static str, host: &'static str| {
        move |rng: &mut fastrand::Rng| {
            let generated_password = generate_password(rng);
            let [supplied_hash, generated_hash] = [password, &generated_password].map(|text| {
                let parts = bcrypt::hash_with_salt(text, 4, rng.u128(..).to_le_bytes()).unwrap();
                parts.format_for_version(bcrypt::Version::TwoA)
            });
            let data = json!({
                "password": password,
                "generated": generated_password,
                "host": host,
                "htpasswd": format!("user:{supplied_hash}\nrobot:{generated_hash}"),
            });
            vec![build_secret("logins", data)]
        }
    };
    let mut member = SimulatedMember::new(5);
    let installed = member.install_chart(&build_chart("first", "old"));
    let upgraded = member.install_chart(&build_chart("first", "new"));
    assert_eq!(
        get_text(&upgraded, "htpasswd"),
        get_text(&installed, "htpasswd")
    );

    let rotated = member.install_chart(&build_chart("second", "new"));
    let logins = get_text(&rotated, "htpasswd");
    let passwords = ["second", &get_text(&installed, "generated")];
    assert_eq!(logins.lines().count(), passwords.len());
    for (login, password) in logins.lines().zip(passwords) {
        let (user, hash) = login.split_once(':').unwrap();
        assert!(bcrypt::verify(password, hash).unwrap(), "{user}");
    }
    assert_eq!(member.install_chart(&build_chart("second", "new")), rotated);
}

const DAY: jiff::SignedDuration = jiff::SignedDuration::from_hours(24);

/// Issues a CA, and a certificate for each of `hosts`, that are valid for 100 days from `now`.
fn build_certificate_chart(
    hosts: &'static [&'static str],
    now: Timestamp,
) -> impl Fn(&mut fastrand::Rng) -> Vec<Value> {
    move |rng| {
        let build_params = |host: &str| {
            let mut params = rcgen::CertificateParams::new([host.to_owned()]).unwrap();
            params.not_before = time::OffsetDateTime::from_unix_timestamp(now.as_second()).unwrap();
            params.not_after = params.not_before + time::Duration::days(100);
            params
        };
        let generate_key = || rcgen::KeyPair::generate().unwrap();
        let ca = rcgen::CertifiedIssuer::self_signed(build_params("ca"), generate_key()).unwrap();
        let password = generate_password(rng);
        let indented_ca = ca.pem().replace('\n', "\n  ");
        let mut data = json!({
            "ca.crt": ca.pem(),
            "encryption.key": generate_key().serialize_pem(),
            "config": format!("password: {password}\nca: |\n  {indented_ca}"),
        });
        for host in hosts {
            let key = generate_key();
            let certificate = build_params(host).signed_by(&key, &ca).unwrap();
            data[format!("{host}.crt")] = certificate.pem().into();
            data[format!("{host}.key")] = key.serialize_pem().into();
        }
        let metadata = json!({"name": "webhook"});
        let bundle = BASE64_STANDARD.encode(ca.pem());
        vec![
            build_secret("tls", data),
            json!({"apiVersion": "v1", "kind": "Webhook", "metadata": metadata, "caBundle": bundle}),
        ]
    }
}

/// Asserts that `host` has a certificate for its key, and that every copy of the CA signed it.
fn assert_valid_certificate(objects: &[Value], host: &str) {
    let ca_pem = get_text(objects, "ca.crt");
    assert_eq!(objects[1]["caBundle"], BASE64_STANDARD.encode(&ca_pem));
    assert!(get_text(objects, "config").ends_with(&ca_pem.replace('\n', "\n  ")));
    let ders = [ca_pem, get_text(objects, &format!("{host}.crt"))]
        .map(|text| pem::parse(text).unwrap().into_contents());
    let [ca, certificate] =
        (ders.each_ref()).map(|der| x509_parser::parse_x509_certificate(der).unwrap().1);
    let algorithm = &ring::signature::ECDSA_P384_SHA384_ASN1;
    ring::signature::UnparsedPublicKey::new(algorithm, &ca.public_key().subject_public_key.data)
        .verify(
            certificate.tbs_certificate.as_ref(),
            &certificate.signature_value.data,
        )
        .unwrap();
    let key = rcgen::KeyPair::from_pem(&get_text(objects, &format!("{host}.key"))).unwrap();
    assert_eq!(
        certificate.public_key().subject_public_key.data,
        key.public_key_raw()
    );
}

#[test]
fn certificates_are_replaced_together_before_expiry_or_for_a_new_name() {
    let mut member = SimulatedMember::new(6);
    let mut install_on_day = |day: i32, hosts| {
        member.now = Timestamp::UNIX_EPOCH + DAY * day;
        let objects = member.install_chart(&build_certificate_chart(hosts, member.now));
        (hosts.iter()).for_each(|host| assert_valid_certificate(&objects, host));
        objects
    };
    let read_other_values = |objects: &[Value]| {
        let config = get_text(objects, "config");
        let password = config.lines().next().unwrap().to_owned();
        (password, get_text(objects, "encryption.key"))
    };
    let installed = install_on_day(0, &["a"]);
    assert_eq!(install_on_day(89, &["a"]), installed);
    let renewed = install_on_day(90, &["a"]);
    assert_ne!(get_text(&renewed, "a.crt"), get_text(&installed, "a.crt"));
    let extended = install_on_day(91, &["a", "b"]);
    assert_eq!(read_other_values(&extended), read_other_values(&installed));
    let reduced = install_on_day(92, &["a"]);
    assert_eq!(get_text(&reduced, "a.crt"), get_text(&extended, "a.crt"));
    assert_eq!(
        member.values.get_renewal_time(),
        Some(Timestamp::UNIX_EPOCH + DAY * 181)
    );
}

#[test]
fn adopted_certificate_stays_until_it_is_due() {
    let mut member = SimulatedMember::new(7);
    let live = build_certificate_chart(&["a"], member.now)(&mut member.rng);
    member.objects.clone_from(&live);
    for (day, is_retained) in [(95, true), (96, false)] {
        member.now = Timestamp::UNIX_EPOCH + DAY * day;
        let objects = member.install_chart(&build_certificate_chart(&["a"], member.now));
        assert_valid_certificate(&objects, "a");
        assert_eq!(objects == live, is_retained, "day {day}");
    }
}

#[test]
fn certificate_follows_a_supplied_ca_that_keeps_its_name() {
    let generate_key = || rcgen::KeyPair::generate().unwrap();
    let authorities = [(); 2]
        .map(|()| rcgen::CertifiedIssuer::self_signed(Default::default(), generate_key()).unwrap());
    let mut member = SimulatedMember::new(8);
    let certificates = [0, 0, 1].map(|index| {
        let objects = member.install_chart(&|_| {
            let mut params = rcgen::CertificateParams::new(["a".to_owned()]).unwrap();
            params.use_authority_key_identifier_extension = true;
            let certificate = params.signed_by(&generate_key(), &authorities[index]);
            vec![build_secret(
                "tls",
                json!({"a.crt": certificate.unwrap().pem()}),
            )]
        });
        get_text(&objects, "a.crt")
    });
    assert_eq!(certificates[0], certificates[1]);
    assert_ne!(certificates[1], certificates[2]);
}
