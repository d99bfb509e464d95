use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::{SignedDuration, Timestamp};
use x509_parser::pem::parse_x509_pem;

use super::*;
use crate::api::object::set_metadata_entry;
use crate::database::render::secret_record::RecordStatus;

const TLS_PATCH: &str = "{tls: true, issuer: {name: KubeBlocks}}";

fn build_generation_inputs(seed: u8, day: i64) -> GenerationInputs {
    let now = Timestamp::from_second(1_800_000_000).unwrap() + SignedDuration::from_hours(24 * day);
    GenerationInputs {
        now,
        seed: [seed; 32],
        generate_key: rcgen::KeyPair::generate,
    }
}

fn adopt_member_objects(
    fixture: &RenderFixture,
    existing: &[Value],
    seed: u8,
) -> Result<MemberSecretRecord, String> {
    MemberSecretRecord::from_member_objects(
        &fixture.render_database(),
        existing,
        None,
        &build_generation_inputs(seed, 0),
    )
}

#[test]
fn credential_substitutes_all_placeholders() {
    let patterns = "{uuid: $(UUID), hex: $(UUID_HEX), b64: $(UUID_B64), text: $(UUID_STR_B64), \
                    user: short, $(KB_CLUSTER_COMP_NAME)-key: $(UNKNOWN)}";
    let fixture = RenderFixture::new().patch_object(
        "ClusterDefinition",
        "/spec/connectionCredential",
        patterns,
    );
    let values = fixture
        .render_database_with_secrets(&adopt_member_objects(&fixture, &[], 1).unwrap().generated)
        .decode_credential();
    let password = &values["password"];
    assert!(
        password.len() == 24
            && password
                .chars()
                .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit())
    );
    assert_eq!(values["endpoint"], "books-main.shop.svc:5432");
    assert_eq!(
        values["url"],
        format!("sql://admin:{password}@books-main-headless.shop.svc")
    );
    assert_eq!(values["books-main-key"], "$(UNKNOWN)");
    assert_eq!(values["uuid"].replace('-', ""), values["hex"]);
    assert_eq!(
        hex::encode(
            BASE64_STANDARD
                .decode(format!("{}==", values["b64"]))
                .unwrap()
        ),
        values["hex"]
    );
    assert_eq!(
        BASE64_STANDARD
            .decode(format!("{}=", values["text"]))
            .unwrap(),
        values["hex"].as_bytes()
    );
    assert_ne!(
        fixture
            .render_database_with_secrets(
                &adopt_member_objects(&fixture, &[], 2).unwrap().generated
            )
            .decode_credential()["password"],
        *password
    );
}

#[test]
fn adoption_rebuilds_missing_record_from_member_objects() {
    let fixture = RenderFixture::new().patch_component(TLS_PATCH);
    let running = fixture
        .render_database_with_secrets(&adopt_member_objects(&fixture, &[], 1).unwrap().generated);
    let adopted = adopt_member_objects(&fixture, &running.0, 2).unwrap();
    assert_eq!(
        fixture.render_database_with_secrets(&adopted.generated),
        running
    );
    assert_eq!(
        MemberSecretRecord::from_secret(&adopted.to_secret(&fixture.database.to_key(), "eu")),
        Ok(adopted)
    );

    // The running StatefulSet determines which updates are valid, as the lost record did.
    let shrunk = fixture.patch_database(
        "/spec/componentSpecs/0/volumeClaimTemplates/0/spec/resources/requests",
        "storage: 1Gi",
    );
    let errors = adopt_member_objects(&shrunk, &running.0, 3)
        .unwrap()
        .compute_status(&shrunk.render_database(), build_generation_inputs(0, 0).now)
        .unwrap_err();
    assert!(
        errors.to_string().contains("cannot shrink from 2Gi to 1Gi"),
        "{errors}"
    );
}

#[test]
fn catalog_rejects_undecodable_record_without_quoting_content() {
    let fixture = RenderFixture::new();
    let mut secret = adopt_member_objects(&fixture, &[], 1)
        .unwrap()
        .to_secret(&fixture.database.to_key(), "eu");
    let key = secret.to_key();
    assert_eq!(fixture.build_catalog().get_record(&key), Ok(None));
    for data in [
        json!({}),
        json!({"record": BASE64_STANDARD.encode(r#"{"generated": "hunter2"}"#)}),
    ] {
        secret["data"] = data;
        let catalog = DatabaseCatalog::from_iter([&secret]);
        let message = catalog.get_record(&key).unwrap_err().to_string();
        assert!(
            message.contains(key.name()) && !message.contains("hunter2"),
            "{message}"
        );
    }
}

#[test]
fn adoption_rejects_undecodable_group_spec() {
    let fixture = RenderFixture::new();
    let mut running = fixture
        .render_database_with_secrets(&adopt_member_objects(&fixture, &[], 1).unwrap().generated)
        .0;
    let stateful_set = running
        .iter_mut()
        .find(|object| object.kind() == "StatefulSet")
        .unwrap();
    set_metadata_entry(stateful_set, "annotations", labels::GROUP, "{");
    let message = adopt_member_objects(&fixture, &running, 2).unwrap_err();
    assert!(
        message.starts_with("cannot decode annotation pennant.dev/group of StatefulSet"),
        "{message}"
    );
}
#[test]
fn login_is_unchanged_after_definition_update() {
    let generated = adopt_member_objects(&RenderFixture::new(), &[], 1)
        .unwrap()
        .generated;
    let edited = RenderFixture::new().patch_object(
        "ClusterDefinition",
        "/spec/connectionCredential",
        "{username: root, password: $(UUID)}",
    );
    assert_eq!(
        edited
            .render_database_with_secrets(&generated)
            .decode_credential(),
        RenderFixture::new()
            .render_database_with_secrets(&generated)
            .decode_credential()
    );
}

#[test]
fn adoption_preserves_identity_and_requires_seed_secret_to_replace_keys() {
    let fixture = RenderFixture::new();
    let running = fixture
        .render_database_with_secrets(&adopt_member_objects(&fixture, &[], 1).unwrap().generated);
    let mut existing = vec![
        running.get_stateful_set().clone(),
        running.get("Secret", "books-conn-credential").clone(),
    ];
    assert!(
        adopt_member_objects(&fixture, &existing, 2)
            .unwrap_err()
            .contains("would replace the random keys in ConfigMap shop/books-main-keys")
    );
    existing.push(json!({"kind": "Secret", "metadata": {"name": "books-seed"}}));
    let adopted = fixture.render_database_with_secrets(
        &adopt_member_objects(&fixture, &existing, 2)
            .unwrap()
            .generated,
    );
    assert_eq!(
        adopted.get_pod_template().labels(),
        running.get_pod_template().labels()
    );
}

#[test]
fn pvc_adoption_requires_halted_database_and_credential() {
    let fixture = RenderFixture::new();
    let record = adopt_member_objects(&fixture, &[], 1).unwrap();
    let running = fixture.render_database_with_secrets(&record.generated);
    let secret = running.get("Secret", "books-conn-credential").clone();
    let mut pvc = backup::build_pvc(
        running.get_stateful_set(),
        "data",
        "data-books-main-0",
        None,
    )
    .unwrap();
    assert!(
        adopt_member_objects(&fixture, &[secret.clone(), pvc.clone()], 2)
            .unwrap_err()
            .contains("does not belong to a halted database")
    );

    set_metadata_entry(
        &mut pvc,
        "annotations",
        labels::LAST_APPLIED_CLUSTER,
        record.format_last_applied(&fixture.database.to_key()),
    );
    assert!(
        adopt_member_objects(&fixture, &[pvc.clone()], 2)
            .unwrap_err()
            .contains("its password is missing")
    );
    let halted = [secret, pvc];
    assert_eq!(
        fixture
            .render_database_with_secrets(
                &adopt_member_objects(&fixture, &halted, 2)
                    .unwrap()
                    .generated
            )
            .decode_credential(),
        running.decode_credential()
    );

    let upgraded = fixture
        .patch_object("ClusterVersion", "/metadata", "name: ledger-2")
        .patch_database("/spec", "clusterVersionRef: ledger-2");
    assert!(
        adopt_member_objects(&upgraded, &halted, 2)
            .unwrap_err()
            .contains("spec.clusterVersionRef: was ledger-1")
    );
    let allowed = upgraded.patch_database(
        "/metadata",
        "annotations: {clusters.apps.kubeblocks.io/allow-inconsistent-cv: 'true'}",
    );
    adopt_member_objects(&allowed, &halted, 2).unwrap();
}

#[test]
fn restored_password_replaces_generated_password_when_decryptable() {
    // "from-backup", encrypted with the passphrase "open sesame" by Python's cryptography package.
    let backups = json!({"main": {"connectionPassword": "AAECAwQFBgcICQoLCgv1VhzcILmOy4TEPakzMVvy0jTpm2Fn+eZR"}});
    let annotation = json!({"annotations": {labels::RESTORE_FROM_BACKUP: backups.to_string()}});
    let fixture = RenderFixture::new().patch_database("/metadata", &annotation.to_string());
    let with_passphrase = |passphrase: &str| {
        fixture.clone().with_object(&format!(
            "{{apiVersion: v1, kind: Secret, metadata: {{name: backup-encryption, namespace: \
             pennant-system}}, stringData: {{DP_ENCRYPTION_KEY: {passphrase}}}}}"
        ))
    };
    assert!(
        fixture.collect_errors()[0]
            .contains("needs key DP_ENCRYPTION_KEY of Secret pennant-system/backup-encryption")
    );
    assert!(with_passphrase("wrong").collect_errors()[0].contains("does not decrypt"));
    let fixture = with_passphrase("open sesame");
    assert_eq!(
        fixture
            .render_database_with_secrets(
                &adopt_member_objects(&fixture, &[], 1).unwrap().generated
            )
            .decode_credential()["password"],
        "from-backup"
    );
    assert_eq!(
        fixture.render_objects().decode_credential()["password"],
        "<generated>"
    );
}

#[test]
fn certificates_cover_service_names_and_renew_under_same_ca() {
    let fixture = RenderFixture::new().patch_component(TLS_PATCH);
    let rendered = fixture.render_database();
    let first = adopt_member_objects(&fixture, &[], 1).unwrap();
    let render_tls_files = |record: &MemberSecretRecord| {
        catalog::extract_text_data(
            fixture
                .render_database_with_secrets(&record.generated)
                .get("Secret", "books-main-tls-certs"),
        )
    };
    let [authority, leaf] = ["ca.crt", "tls.crt"].map(|file| {
        parse_x509_pem(render_tls_files(&first)[file].as_bytes())
            .unwrap()
            .1
    });
    let authority = authority.parse_x509().unwrap();
    let leaf = leaf.parse_x509().unwrap();
    assert_eq!(leaf.issuer(), authority.subject());
    let names = format!(
        "{:?}",
        leaf.subject_alternative_name().unwrap().unwrap().value
    );
    for name in [
        "books-main.shop.svc",
        "books-main-readonly",
        "*.books-main-headless.shop.svc.cluster.local",
        "localhost",
    ] {
        assert!(names.contains(&format!("{name:?}")), "{name} in {names}");
    }

    let compute_status = |record: &MemberSecretRecord, day| {
        record
            .compute_status(&rendered, build_generation_inputs(0, day).now)
            .unwrap()
    };
    assert_eq!(
        compute_status(&first, 244),
        RecordStatus {
            is_complete: true,
            is_outdated: false,
            renewal_time: Some(build_generation_inputs(0, 245).now)
        }
    );
    assert_eq!(
        compute_status(&first, 245),
        RecordStatus {
            is_complete: true,
            is_outdated: true,
            renewal_time: None
        }
    );
    let second = first
        .clone()
        .into_renewed(&rendered, &build_generation_inputs(2, 245))
        .unwrap();
    assert!(!compute_status(&second, 245).is_outdated);
    assert_eq!(
        render_tls_files(&second)["ca.crt"],
        render_tls_files(&first)["ca.crt"]
    );
    assert_ne!(
        fixture
            .render_database_with_secrets(&second.generated)
            .get_pod_template(),
        fixture
            .render_database_with_secrets(&first.generated)
            .get_pod_template()
    );

    let exposed = fixture
        .clone()
        .patch_component("services: [{name: public}]")
        .render_database();
    assert!(
        second
            .compute_status(&exposed, build_generation_inputs(0, 245).now)
            .unwrap()
            .is_outdated
    );
}

#[test]
fn user_provided_certificate_is_mounted_and_not_issued() {
    let issuer = "{tls: true, issuer: {name: UserProvided, secretRef: {name: mine, ca: a, cert: \
                  b, key: c}}}";
    let objects = RenderFixture::new()
        .patch_component(issuer)
        .render_objects();
    assert!(objects.get("Secret", "books-main-tls-certs").is_null());
    let items = "[{key: a, path: ca.crt}, {key: b, path: tls.crt}, {key: c, path: tls.key}]";
    assert_equals_yaml(
        &objects.get_pod_template()["spec"]["volumes"][2]["secret"],
        &format!("{{secretName: mine, optional: false, items: {items}}}"),
    );
}
