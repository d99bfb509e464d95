//! Termination policies, and the events that must not delete a database.

use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use super::*;
use crate::harness::{assert_stays_true, get_eu_member, get_us_member, wait_until};

const PVC_KIND: &str = "PersistentVolumeClaim";
const CREDENTIAL_SECRETS: [&str; 2] = ["books-conn-credential", "books-seed"];

/// Creates `books` on eu and us and returns its namespace. Each member gets four PVCs: data, a
/// backup, a protected backup, and one that another tool manages.
fn create_database(hub: &TestHub, termination_policy: &str) -> String {
    let namespace = hub.create_namespace("books");
    hub.apply_objects(LEDGER_DEFINITION);
    hub.apply_objects(build_propagation_policy(&namespace, &["eu", "us"]));
    hub.apply_objects(build_database(&namespace, termination_policy));
    wait_until_applied(hub, &namespace);
    for member in [get_eu_member(), get_us_member()] {
        let stateful_set = member
            .get_object("StatefulSet", &namespace, "books-main")
            .unwrap();
        let create_pvc = |name, labels: Value| {
            let mut claim =
                pennant::database::render::backup::build_pvc(&stateful_set, "data", name, None)
                    .unwrap();
            json_patch::merge(&mut claim["metadata"]["labels"], &labels);
            member.apply_objects(claim);
        };
        create_pvc("data-books-main-0", json!({}));
        create_pvc("backup", json!({"pennant.dev/backup": "a"}));
        create_pvc(
            "protected",
            json!({"pennant.dev/backup": "b", "kubeblocks.io/backup-protection": "Retain"}),
        );
        create_pvc("stranger", json!({"app.kubernetes.io/managed-by": "Helm"}));
    }
    namespace
}

/// Omits terminating objects, because no controller on the members removes PVC finalizers.
fn list_object_names(member: &TestServer, kind: &str, namespace: &str) -> Vec<String> {
    let active_objects = member
        .list_objects(kind, namespace)
        .into_iter()
        .filter(|object| object.get_metadata_field("deletionTimestamp").is_empty());
    active_objects
        .map(|object| object.name().to_owned())
        .collect()
}

fn delete_database(hub: &TestHub, namespace: &str) {
    hub.delete_object(DATABASE_KIND, namespace, "books");
    hub.wait_for_deletion(DATABASE_KIND, namespace, "books");
}

#[test]
fn termination_policy_selects_deleted_objects() {
    let hub = TestHub::start_with_members();
    let namespace = &create_database(&hub, "DoNotTerminate");
    hub.delete_object(DATABASE_KIND, namespace, "books");
    hub.wait_for_object(DATABASE_KIND, namespace, "books", |database| {
        find_condition(database, "Terminating")["reason"] == "DoNotTerminate"
    });
    assert_stays_true("the StatefulSet exists", || {
        get_eu_member()
            .get_object("StatefulSet", namespace, "books-main")
            .is_some()
    });
    get_us_member().delete_object(PVC_KIND, namespace, "backup");
    get_us_member().delete_object(PVC_KIND, namespace, "protected");
    hub.patch_object(
        DATABASE_KIND,
        namespace,
        "books",
        json!({"spec": {"terminationPolicy": "Delete"}}),
    );
    hub.wait_for_deletion(DATABASE_KIND, namespace, "books");
    for kind in [
        "StatefulSet",
        "Service",
        "Secret",
        "ConfigMap",
        "PodDisruptionBudget",
        "Role",
        "ServiceAccount",
    ] {
        assert_eq!(
            list_object_names(get_us_member(), kind, namespace),
            [""; 0],
            "{kind}"
        );
    }
    assert_eq!(
        list_object_names(get_us_member(), PVC_KIND, namespace),
        ["stranger"]
    );
    assert_eq!(
        list_object_names(get_eu_member(), PVC_KIND, namespace),
        ["backup", "protected", "stranger"]
    );
    assert_eq!(
        list_object_names(get_eu_member(), "Secret", namespace),
        CREDENTIAL_SECRETS
    );

    let namespace = &create_database(&hub, "WipeOut");
    delete_database(&hub, namespace);
    assert_eq!(
        list_object_names(get_us_member(), PVC_KIND, namespace),
        ["protected", "stranger"]
    );
    assert_eq!(
        list_object_names(get_us_member(), "Secret", namespace),
        CREDENTIAL_SECRETS
    );

    let namespace = &create_database(&hub, "WipeOut");
    for member in [get_eu_member(), get_us_member()] {
        member.delete_object(PVC_KIND, namespace, "protected");
    }
    delete_database(&hub, namespace);
    assert_eq!(
        list_object_names(get_us_member(), PVC_KIND, namespace),
        ["stranger"]
    );
    assert_eq!(
        list_object_names(get_us_member(), "Secret", namespace),
        [""; 0]
    );
    wait_until("the binding is deleted", || {
        hub.list_objects("ResourceBinding", namespace).is_empty()
    });
    let hub_secrets = hub.list_objects("Secret", "pennant-system");
    assert!(
        hub_secrets
            .iter()
            .all(|secret| secret.get_label("pennant.dev/generated-for").is_none())
    );
}

#[test]
fn termination_retains_credentials_while_retained_pvc_exists() {
    let hub = TestHub::start_with_members();
    let namespace = &create_database(&hub, "Delete");
    let retain_patch =
        json!({"metadata": {"labels": {"kubeblocks.io/backup-protection": "Retain"}}});
    get_eu_member().patch_object(PVC_KIND, namespace, "data-books-main-0", retain_patch);
    for name in ["backup", "protected"] {
        get_eu_member().delete_object(PVC_KIND, namespace, name);
    }
    let original_credentials = read_password(get_eu_member(), namespace);
    delete_database(&hub, namespace);
    assert_eq!(
        list_object_names(get_eu_member(), PVC_KIND, namespace),
        ["data-books-main-0", "stranger"]
    );
    hub.apply_objects(build_database(namespace, "Delete"));
    wait_until_applied(&hub, namespace);
    assert_eq!(
        read_password(get_eu_member(), namespace),
        original_credentials
    );

    delete_database(&hub, namespace);
    let run_prune = || {
        hub.run_pennant(&["prune", "secret", "-n", namespace, "-C", "eu", "--yes"])
            .stdout
    };
    // `prune` fails while a kind that another test is adding to this member cannot be listed.
    wait_until("prune retains the Secrets", || {
        run_prune().contains("data-books-main-0; delete that object first")
    });
    assert_eq!(
        list_object_names(get_eu_member(), "Secret", namespace),
        CREDENTIAL_SECRETS
    );
    get_eu_member().delete_object(PVC_KIND, namespace, "data-books-main-0");
    wait_until("prune deletes the Secrets", || {
        run_prune().contains("removed from eu")
    });
    assert_eq!(
        list_object_names(get_eu_member(), "Secret", namespace),
        [""; 0]
    );
}

#[test]
fn termination_processes_pvcs_without_secret_record() {
    let hub = TestHub::start_with_members();
    let create_orphaned_database = |termination_policy| {
        let namespace = create_database(&hub, termination_policy);
        hub.apply_objects(build_component_override(
            &namespace,
            "large",
            "us",
            "resources/limits/memory",
            "2Gi".into(),
        ));
        get_us_member().wait_for_object("ConfigMap", &namespace, "books-main-config", |config| {
            config.to_string().contains("= 512MB")
        });
        hub.apply_objects(build_propagation_policy(&namespace, &["eu"]));
        hub.wait_for_object(
            "ResourceBinding",
            &namespace,
            "books-cluster.apps.kubeblocks.io",
            |binding| binding["status"]["summary"] == "1 LeftBehind, 1 Applied",
        );
        namespace
    };
    let deleted_namespace = &create_orphaned_database("Delete");
    let halted_namespace = &create_orphaned_database("Halt");
    let original_credentials = read_password(get_us_member(), halted_namespace);
    hub.kill_controller();
    for record in list_secret_records(&hub) {
        hub.delete_object("Secret", "pennant-system", record.name());
    }
    hub.restart_controller();

    delete_database(&hub, deleted_namespace);
    assert_eq!(
        list_object_names(get_us_member(), PVC_KIND, deleted_namespace),
        ["backup", "protected", "stranger"]
    );
    delete_database(&hub, halted_namespace);
    hub.apply_objects(build_propagation_policy(halted_namespace, &["eu", "us"]));
    hub.apply_objects(build_database(halted_namespace, "Halt"));
    get_us_member().wait_for_object("StatefulSet", halted_namespace, "books-main", |_| true);
    wait_until_applied(&hub, halted_namespace);
    assert_eq!(
        read_password(get_us_member(), halted_namespace),
        original_credentials
    );
}

#[test]
fn halted_database_recovers_only_with_equal_spec() {
    let hub = TestHub::start_with_members();
    let namespace = &create_database(&hub, "Halt");
    let read_keys = || {
        get_eu_member()
            .get_object("ConfigMap", namespace, "books-main-keys")
            .unwrap()["data"]
            .clone()
    };
    let original_credentials = (read_password(get_eu_member(), namespace), read_keys());
    delete_database(&hub, namespace);
    for kind in [
        "StatefulSet",
        "Service",
        "PodDisruptionBudget",
        "RoleBinding",
        "ServiceAccount",
    ] {
        assert_eq!(
            list_object_names(get_eu_member(), kind, namespace),
            [""; 0],
            "{kind}"
        );
    }
    assert_eq!(
        list_object_names(get_eu_member(), "ConfigMap", namespace),
        ["books-main-config", "books-main-env", "books-main-keys"]
    );

    // Deleting a database that was never applied must keep the halted one's PVCs and password.
    let mut mismatched_database = build_database(namespace, "WipeOut");
    mismatched_database["spec"]["componentSpecs"][0]["replicas"] = 3.into();
    hub.apply_objects(mismatched_database);
    wait_for_apply_error(
        &hub,
        namespace,
        "spec.componentSpecs[0].replicas: was 2 in the halted database",
    );
    delete_database(&hub, namespace);
    assert_eq!(
        list_object_names(get_eu_member(), PVC_KIND, namespace),
        ["backup", "data-books-main-0", "protected", "stranger"]
    );

    let mut resized_database = build_database(namespace, "Halt");
    resized_database["spec"]["componentSpecs"][0]["resources"]["limits"]["memory"] = "2Gi".into();
    hub.apply_objects(resized_database.clone());
    wait_for_apply_error(&hub, namespace, "allow-inconsistent-resource");
    assert!(
        get_eu_member()
            .list_objects("StatefulSet", namespace)
            .is_empty()
    );
    resized_database["metadata"]["annotations"] =
        json!({"clusters.apps.kubeblocks.io/allow-inconsistent-resource": "true"});
    hub.apply_objects(resized_database);
    wait_until_applied(&hub, namespace);
    assert_eq!(
        (read_password(get_eu_member(), namespace), read_keys()),
        original_credentials
    );
}

#[test]
fn database_is_deleted_only_by_termination_policy() {
    let hub = TestHub::start_with_members();
    let namespace = &create_database(&hub, "Delete");
    hub.apply_objects(build_propagation_policy(namespace, &["eu"]));
    hub.wait_for_object(
        "ResourceBinding",
        namespace,
        "books-cluster.apps.kubeblocks.io",
        |binding| binding["status"]["summary"] == "1 LeftBehind, 1 Applied",
    );
    assert_eq!(
        list_object_names(get_us_member(), "StatefulSet", namespace),
        ["books-main"]
    );
    delete_database(&hub, namespace);
    assert_eq!(
        list_object_names(get_us_member(), "StatefulSet", namespace),
        [""; 0]
    );
    assert_eq!(
        list_object_names(get_us_member(), PVC_KIND, namespace),
        ["backup", "protected", "stranger"]
    );

    // Objects orphaned by removing a database's finalizer must survive the deletion of a later
    // database with the same name.
    let namespace = &create_database(&hub, "DoNotTerminate");
    hub.apply_objects(build_propagation_policy(namespace, &["eu"]));
    let binding = "books-cluster.apps.kubeblocks.io";
    hub.wait_for_object("ResourceBinding", namespace, binding, |binding| {
        binding["spec"]["leaving"].is_array()
    });
    hub.delete_object(DATABASE_KIND, namespace, "books");
    hub.patch_object(
        DATABASE_KIND,
        namespace,
        "books",
        json!({"metadata": {"finalizers": null}}),
    );
    hub.wait_for_object("ResourceBinding", namespace, binding, |binding| {
        binding["spec"]["clusters"].is_null()
    });
    hub.apply_objects(build_database(namespace, "Delete"));
    wait_until_applied(&hub, namespace);
    delete_database(&hub, namespace);
    assert_eq!(
        list_object_names(get_us_member(), "StatefulSet", namespace),
        ["books-main"]
    );

    let is_intact = |namespace: &str| {
        list_object_names(get_eu_member(), "StatefulSet", namespace) == ["books-main"]
            && list_object_names(get_eu_member(), PVC_KIND, namespace).len() == 4
    };
    let terminating_namespace = &create_database(&hub, "WipeOut");
    let crd_deletion_namespace = &create_database(&hub, "WipeOut");
    hub.delete_object("Namespace", "", terminating_namespace);
    delete_database(&hub, terminating_namespace);
    hub.delete_object(
        "CustomResourceDefinition",
        "",
        "clusters.apps.kubeblocks.io",
    );
    hub.wait_for_object(
        "ResourceBinding",
        crd_deletion_namespace,
        "books-cluster.apps.kubeblocks.io",
        |binding| binding["spec"]["leaving"][0]["action"] == "Keep",
    );
    assert_stays_true("both databases are intact", || {
        is_intact(terminating_namespace) && is_intact(crd_deletion_namespace)
    });
}
