//! Propagation of a database to its members.

use std::collections::HashSet;

use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use super::*;
use crate::harness::{
    assert_stays_true, get_ap_member, get_eu_member, get_shared_members, get_us_member, wait_until,
};

fn read_server_conf(member: &TestServer, namespace: &str) -> String {
    let config = member
        .get_object("ConfigMap", namespace, "books-main-config")
        .unwrap_or_default();
    config["data"]["server.conf"]
        .as_str()
        .unwrap_or_default()
        .to_owned()
}

fn wait_for_stateful_set(member: &TestServer, namespace: &str) -> Value {
    member.wait_for_object("StatefulSet", namespace, "books-main", |_| true)
}

/// Returns the fields whose change would restart a pod or invalidate client credentials.
fn read_stable_fields(member: &TestServer, namespace: &str) -> Value {
    let read_data = |kind, name| member.get_object(kind, namespace, name).unwrap()["data"].clone();
    json!([
        read_data("Secret", "books-conn-credential"),
        read_data("Secret", "books-main-tls-certs"),
        read_data("ConfigMap", "books-main-keys"),
        read_data("ConfigMap", "books-main-rsm-env"),
        wait_for_stateful_set(member, namespace)["spec"]["template"],
    ])
}

#[test]
fn database_propagates_with_stable_per_member_passwords() {
    let hub = TestHub::start_with_members();
    let namespace = &hub.create_namespace("books");
    let mut database = build_database(namespace, "Delete");
    database["spec"]["componentSpecs"][0]["tls"] = true.into();
    database["spec"]["componentSpecs"][0]["issuer"] = json!({"name": "KubeBlocks"});
    hub.apply_objects(LEDGER_DEFINITION);
    hub.apply_objects(build_component_override(
        namespace,
        "large",
        "eu",
        "resources/limits/memory",
        "4Gi".into(),
    ));
    hub.apply_objects(build_component_override(
        namespace,
        "wide",
        "us",
        "replicas",
        3.into(),
    ));
    hub.apply_objects(build_propagation_policy(namespace, &[]));
    hub.apply_objects(database.clone());
    wait_until_applied(&hub, namespace);

    for (member, buffers, replicas) in [
        (get_eu_member(), "1024MB", 2),
        (get_us_member(), "256MB", 3),
        (get_ap_member(), "256MB", 2),
    ] {
        assert!(
            read_server_conf(member, namespace).contains(&format!("shared_buffers = {buffers}"))
        );
        assert_eq!(
            wait_for_stateful_set(member, namespace)["spec"]["replicas"],
            replicas
        );
        let keys = member
            .get_object("ConfigMap", namespace, "books-main-keys")
            .unwrap();
        assert_eq!(
            keys["data"]["login"],
            format!("admin:{}", read_password(member, namespace))
        );
    }
    let passwords: HashSet<_> = get_shared_members()
        .iter()
        .map(|member| read_password(member, namespace))
        .collect();
    assert_eq!(passwords.len(), 3);
    let initial_fields = get_shared_members()
        .each_ref()
        .map(|member| read_stable_fields(member, namespace));
    assert_ne!(
        initial_fields[0][2]["keyfile"],
        initial_fields[2][2]["keyfile"]
    );
    assert_ne!(
        initial_fields[0][3]["KB_CLUSTER_UID"],
        initial_fields[2][3]["KB_CLUSTER_UID"]
    );

    // Each edit forces a new render, which must leave the stable fields unchanged.
    let mut assert_stable_render = |pdb_setting: &str| {
        database["spec"]["componentSpecs"][0]["noCreatePDB"] = (pdb_setting == "off").into();
        hub.apply_objects(database.clone());
        wait_until_applied(&hub, namespace);
        assert_eq!(
            get_shared_members()
                .each_ref()
                .map(|member| read_stable_fields(member, namespace)),
            initial_fields
        );
    };
    hub.restart_controller();
    assert_stable_render("off");
    get_eu_member().wait_for_deletion("PodDisruptionBudget", namespace, "books-main");
    hub.kill_controller();
    assert_eq!(list_secret_records(&hub).len(), 3);
    for record in list_secret_records(&hub) {
        hub.delete_object("Secret", "pennant-system", record.name());
    }
    hub.restart_controller();
    assert_stable_render("on");
    assert_eq!(list_secret_records(&hub).len(), 3);

    let mut public_text = hub.read_log();
    for kind in [
        DATABASE_KIND,
        "ResourceBinding",
        "Event",
        "ConfigMap",
        "OverridePolicy",
    ] {
        public_text += &json!(hub.list_objects(kind, "")).to_string();
    }
    for member in get_shared_members() {
        for kind in ["StatefulSet", "Service", "ConfigMap", "Secret", "Event"] {
            for mut object in member.list_objects(kind, namespace) {
                if kind == "Secret"
                    || object.get_annotation("pennant.dev/sensitive") == Some("true")
                {
                    object["data"].take();
                }
                public_text += &object.to_string();
            }
        }
    }
    let rendered = hub.run_pennant(&["render"]).expect_success();
    assert!(rendered.contains("shared_buffers = 1024MB"), "{rendered}");
    public_text += &rendered;
    for password in passwords {
        assert!(
            !public_text.contains(&password)
                && !public_text.contains(&BASE64_STANDARD.encode(&password))
        );
    }
}

#[test]
fn database_applies_valid_edits_and_rejects_invalid_edits() {
    let hub = TestHub::start_with_members();
    let namespace = &hub.create_namespace("books");
    let mut database = build_database(namespace, "Delete");
    database["spec"]["componentSpecs"][0]["flavour"] = "mint".into();
    hub.apply_objects(build_propagation_policy(namespace, &["eu", "us"]));
    hub.apply_objects(database.clone());
    wait_for_apply_error(&hub, namespace, "ClusterDefinition ledger not found");
    hub.apply_objects(LEDGER_DEFINITION);
    let status = wait_until_applied(&hub, namespace)["status"].clone();
    assert_eq!(
        status["warnings"],
        json!(["spec.componentSpecs[0].flavour: unknown field, which is ignored"])
    );

    // A dynamic parameter is reloaded; any other parameter causes a rolling restart.
    let read_pod_template =
        || wait_for_stateful_set(get_eu_member(), namespace)["spec"]["template"].clone();
    let initial_template = read_pod_template();
    let initial_stateful_set = wait_for_stateful_set(get_eu_member(), namespace);
    hub.apply_objects(
        LEDGER_DEFINITION
            .replace("timeout = 30", "timeout = 60")
            .as_str(),
    );
    wait_until("the edited config template is applied", || {
        read_server_conf(get_eu_member(), namespace).contains("timeout = 60")
    });
    get_eu_member().wait_for_object("StatefulSet", namespace, "books-main", |stateful_set| {
        stateful_set.get_annotation("pennant.dev/group")
            != initial_stateful_set.get_annotation("pennant.dev/group")
    });
    assert_eq!(read_pod_template(), initial_template);
    hub.apply_objects(
        LEDGER_DEFINITION
            .replace("timeout = 30", "workers = 2")
            .as_str(),
    );
    wait_until("the pod template changes", || {
        read_pod_template() != initial_template
    });
    hub.apply_objects(
        LEDGER_DEFINITION
            .replace("containerPort: 9000", "containerPort: 9001")
            .as_str(),
    );
    wait_until("the edited definition is applied", || {
        read_pod_template()["spec"]["containers"][0]["ports"][1]["containerPort"] == 9001
    });

    let size_pointer =
        "/spec/componentSpecs/0/volumeClaimTemplates/0/spec/resources/requests/storage";
    *database.pointer_mut(size_pointer).unwrap() = "2Gi".into();
    hub.apply_objects(database.clone());
    wait_until_applied(&hub, namespace);
    let resized = wait_for_stateful_set(get_eu_member(), namespace);
    assert_eq!(
        pennant::database::render::ReplicaGroupSpec::from_stateful_set(&resized)
            .unwrap()
            .unwrap()
            .volumes[0]
            .size,
        "2Gi"
    );
    assert_eq!(
        resized["spec"]["volumeClaimTemplates"],
        initial_stateful_set["spec"]["volumeClaimTemplates"]
    );
    wait_until("the secret records contain the new size", || {
        list_secret_records(&hub)
            .iter()
            .all(|record| decode_secret_value(record, "record").contains("2Gi"))
    });

    let running_templates = [
        read_pod_template(),
        wait_for_stateful_set(get_us_member(), namespace)["spec"]["template"].clone(),
    ];
    let is_unchanged = || {
        [
            read_pod_template(),
            wait_for_stateful_set(get_us_member(), namespace)["spec"]["template"].clone(),
        ] == running_templates
    };
    let mut invalid = database.clone();
    *invalid.pointer_mut(size_pointer).unwrap() = "1Gi".into();
    invalid["spec"]["componentSpecs"][0]["resources"]["limits"]["memory"] = "2Gi".into();
    hub.apply_objects(invalid);
    let rejected = wait_for_apply_error(
        &hub,
        namespace,
        "requests.storage: cannot shrink from 2Gi to 1Gi",
    );
    assert_ne!(
        rejected["status"]["observedGeneration"],
        rejected["metadata"]["generation"]
    );
    assert_stays_true("the pod templates are unchanged", is_unchanged);
    hub.apply_objects(database);
    wait_until_applied(&hub, namespace);

    hub.apply_objects(build_component_override(
        namespace,
        "greedy",
        "us",
        "resources/requests",
        json!({"memory": "8Gi"}),
    ));
    wait_for_apply_error(
        &hub,
        namespace,
        "us: spec.componentSpecs[0].resources.requests.memory: 8Gi exceeds the limit of 1Gi",
    );
    assert!(is_unchanged());
}

#[test]
fn existing_database_is_adopted_only_with_overwrite() {
    let hub = TestHub::start_with_members();
    let namespace = &hub.create_namespace("books");
    get_eu_member().wait_for_object("Namespace", "", namespace, |_| true);
    let metadata = json!({
        "name": "books-conn-credential",
        "namespace": namespace,
        "labels": {"app.kubernetes.io/instance": "books"},
    });
    get_eu_member().apply_objects(json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata,
        "stringData": {"password": "from-before"},
    }));
    hub.apply_objects(LEDGER_DEFINITION);
    hub.apply_objects(build_propagation_policy(namespace, &["eu"]));
    hub.apply_objects(build_database(namespace, "Delete"));
    wait_for_apply_error(&hub, namespace, "is not owned by this hub");
    assert!(
        get_eu_member()
            .list_objects("StatefulSet", namespace)
            .is_empty()
    );

    hub.patch_object(
        "PropagationPolicy",
        namespace,
        "databases",
        json!({"spec": {"conflictResolution": "Overwrite"}}),
    );
    wait_until_applied(&hub, namespace);
    assert_eq!(read_password(get_eu_member(), namespace), "from-before");
    assert_eq!(
        get_eu_member()
            .get_object("ConfigMap", namespace, "books-main-keys")
            .unwrap()["data"]["login"],
        "admin:from-before"
    );
}
