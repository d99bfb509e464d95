//! Backups to object storage, declared roles, the pooler and password rotation.

use jiff::Timestamp;

use super::*;
use crate::api::object::as_items;

const BACKUP: &str =
    "backup: {s3: {endpoint: 'https://s3.example:8443', bucket: b, secretName: s3}}";

fn build_fixture(driver: &str, spec_patch: &str) -> RenderFixture {
    RenderFixture::new()
        .patch_component_definition(&format!("pennant: {{agent: {driver}}}"))
        .with_object(include_str!("../../../../policies/databases/agent.yaml"))
        .patch_database("/spec", &format!("{{{spec_patch}}}"))
}

fn decode_settings(objects: &RenderedObjects) -> Value {
    let data = &objects.get("ConfigMap", "books-main-agent")["data"];
    serde_json::from_str(data["settings.json"].as_str().unwrap()).unwrap()
}

#[test]
fn agent_changes_no_object_of_a_database_without_its_fields() {
    let objects = build_fixture("postgresql", "backup: {enabled: true}").render_objects();
    assert_eq!(objects, RenderFixture::new().render_objects());
}

#[test]
fn repository_path_differs_by_member_and_identity() {
    let fixture = build_fixture("postgresql", BACKUP);
    let render_path = |seed: &str, member: &str| {
        let generated = GeneratedSecrets::from_seed(seed.into());
        let settings = decode_settings(&fixture.render_database_with_secrets(&generated));
        generated.substitute_member_name(settings["repository"].as_str().unwrap().into(), member)
    };
    let identity = GeneratedSecrets::from_seed("a".into()).identity;
    assert_eq!(
        render_path("a", "eu-1"),
        format!("shop/books/eu-1/{}/main", &identity[28..])
    );
    assert_ne!(render_path("a", "eu-1"), render_path("b", "eu-1"));
}

#[test]
fn settings_change_leaves_pod_template_unchanged() {
    let fixture = build_fixture("postgresql", BACKUP);
    let before = fixture.render_objects();
    let patch = "{backup: {enabled: false}, roles: [{name: shop}]}";
    let after = fixture.patch_database("/spec", patch).render_objects();
    assert_eq!(before.get_pod_template(), after.get_pod_template());
    let archives_wal = |objects: &RenderedObjects| {
        objects.get("ConfigMap", "books-main-agent")["data"]["archive-wal"].is_string()
    };
    assert_eq!((archives_wal(&before), archives_wal(&after)), (true, false));
    assert_eq!(
        decode_settings(&before)["backup"]["retentionSeconds"],
        7 * 86_400
    );
}

#[test]
fn storage_secret_is_a_dependency_only_if_the_hub_has_it() {
    let fixture = build_fixture("snapshot", BACKUP);
    let result = fixture.try_render_database();
    assert_line_prefixes(
        &format_errors(&result.warnings),
        &["spec.backup.s3.secretName: Secret \"s3\" is not on the hub"],
    );
    assert_eq!(result.rendered.unwrap().storage_secret, None);
    let secret = "{apiVersion: v1, kind: Secret, metadata: {name: s3, namespace: shop}}";
    let rendered = fixture.with_object(secret).render_database();
    assert_eq!(rendered.storage_secret.as_deref(), Some("s3"));
}

#[test]
fn agent_containers_inherit_the_main_container() {
    let source = "restoreFrom: {database: old, time: '2027-01-08T12:00:00Z'}";
    let objects =
        build_fixture("postgresql", &format!("{BACKUP}, {source}, pooler: {{}}")).render_objects();
    let pod = &objects.get_pod_template()["spec"];
    let containers = [&pod["containers"], &pod["initContainers"]]
        .map(as_items)
        .concat();
    for name in ["agent", "pooler", "restore"] {
        let container = containers.iter().find(|item| item["name"] == name).unwrap();
        for field in ["image", "env", "envFrom", "volumeMounts"] {
            assert_eq!(container[field], containers[0][field], "{name}: {field}");
        }
        assert_eq!(container["resources"]["limits"]["memory"], "1Gi");
    }
    let service = objects.get("Service", "books-main-pooler");
    assert_eq!(service["spec"]["ports"][0]["targetPort"], "pooler");
}

#[test]
fn agent_fields_are_rejected_by_name() {
    let with_backup =
        |patch: &str| build_fixture("postgresql", BACKUP).patch_database("/spec", patch);
    for (patch, expected) in [
        (
            "backup: {method: xtrabackup}",
            "spec.backup.method: unknown",
        ),
        (
            "backup: {cronExpression: daily}",
            "spec.backup.cronExpression: has 1 fields",
        ),
        (
            "backup: {retentionPeriod: 0d}",
            "spec.backup.retentionPeriod: \"0d\" must",
        ),
        (
            "backup: {retentionPeriod: 999y}",
            "spec.backup.retentionPeriod: \"999y\" must",
        ),
        (
            "backup: {s3: {endpoint: 'http://s3.example'}}",
            "spec.backup.s3.endpoint: must",
        ),
        (
            "backup: {s3: {bucket: null}}",
            "spec.backup.s3.bucket: is required",
        ),
        (
            "backup: {s3: {prefix: a/../b}}",
            "spec.backup.s3.prefix: must",
        ),
        (
            "restoreFrom: {database: old}",
            "spec.restoreFrom.time: is required",
        ),
        (
            "restoreFrom: {database: ../x, time: '2027-01-08T12:00:00Z'}",
            "spec.restoreFrom.database: must",
        ),
        (
            "{backup: null, restoreFrom: {database: x, time: '2027-01-08T12:00:00Z'}}",
            "spec.restoreFrom: requires spec.backup.s3",
        ),
        (
            "roles: [{name: postgres}]",
            "spec.roles[0].name: \"postgres\" is reserved",
        ),
        (
            "roles: [{name: a}, {name: a}]",
            "spec.roles[1].name: \"a\" is a duplicate",
        ),
        ("roles: [{name: 'a b'}]", "spec.roles[0].name: must"),
        (
            "databases: [{name: a, owner: b}]",
            "spec.databases[0].owner: must",
        ),
        ("pooler: {poolSize: 0}", "spec.pooler.poolSize: must"),
        (
            "pooler: {mode: Statement}",
            "spec.pooler.mode: unknown variant",
        ),
    ] {
        assert_line_prefixes(&with_backup(patch).collect_errors(), &[expected]);
    }
    assert_line_prefixes(
        &build_fixture("snapshot", "pooler: {}").collect_errors(),
        &["spec.pooler: is not supported by"],
    );
    assert_line_prefixes(
        &build_fixture("null", BACKUP).collect_errors(),
        &["spec.backup.s3: is not supported by"],
    );
}

#[test]
fn rotation_replaces_passwords_once_and_survives_loss_of_the_record() {
    let fixture = build_fixture("postgresql", "roles: [{name: shop_owner}]");
    let annotate = |time: &str| {
        let patch = json!({"annotations": {labels::ROTATE_CREDENTIALS: time}});
        fixture
            .clone()
            .patch_database("/metadata", &patch.to_string())
    };
    let build_inputs = |seed_byte| GenerationInputs {
        now: Timestamp::UNIX_EPOCH,
        seed: [seed_byte; 32],
        generate_key: rcgen::KeyPair::generate,
    };
    let render_passwords = |record: &MemberSecretRecord| {
        let objects = fixture.render_database_with_secrets(&record.generated);
        ["books-conn-credential", "books-role-shop-owner"].map(|name| {
            objects.get("Secret", name)["data"]["password"]
                .as_str()
                .unwrap()
                .to_owned()
        })
    };
    let adopt = |database: &RenderedDatabase, existing: &[Value], seed_byte| {
        MemberSecretRecord::from_member_objects(database, existing, None, &build_inputs(seed_byte))
            .unwrap()
    };
    let original = adopt(&fixture.render_database(), &[], 1);

    let requested = annotate("2027-01-08T12:00:00Z").render_database();
    let is_outdated = |record: &MemberSecretRecord, database: &RenderedDatabase| {
        record
            .compute_status(database, Timestamp::UNIX_EPOCH)
            .unwrap()
            .is_outdated
    };
    assert!(is_outdated(&original, &requested));
    let rotated = original
        .clone()
        .into_renewed(&requested, &build_inputs(2))
        .unwrap();
    for (before, after) in render_passwords(&original)
        .iter()
        .zip(render_passwords(&rotated))
    {
        assert_ne!(*before, after);
    }
    for unchanged in [
        &annotate("2027-01-08T12:00:00Z"),
        &annotate("2027-01-07T00:00:00Z"),
        &fixture,
    ] {
        assert!(!is_outdated(&rotated, &unchanged.render_database()));
    }

    let member_secrets = requested.render_secrets(&rotated.generated).unwrap();
    let recovered = adopt(&requested, &member_secrets, 3);
    assert_eq!(render_passwords(&recovered), render_passwords(&rotated));
    assert_line_prefixes(
        &annotate("yesterday").collect_errors(),
        &["metadata.annotations[pennant.dev/rotate-credentials]: must be a time"],
    );
}
