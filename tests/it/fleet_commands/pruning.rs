//! `prune`.

use pennant::api::object::ObjectExt;
use serde_json::json;

use super::{assert_contains_all, assert_row, load_quickstart};
use crate::harness::{
    CommandRunner, TcpFaultProxy, TestHub, generate_unique_name, get_eu_member, get_us_member,
    wait_until,
};

#[test]
fn prune_deletes_only_orphaned_objects_after_confirmation() {
    let hub = TestHub::start_without_members();
    let namespace = generate_unique_name("shop");
    let proxy = TcpFaultProxy::from_server(get_us_member());
    hub.add_member(get_eu_member());
    hub.add_member_at_url(get_us_member(), &proxy.format_url());
    let pvc_manifest = format!(
        "apiVersion: v1\nkind: PersistentVolumeClaim\nmetadata: {{name: data, namespace: {namespace}}}\n\
         spec: {{accessModes: [ReadWriteOnce], resources: {{requests: {{storage: 1Gi}}}}}}\n"
    );
    hub.build_pennant_command()
        .args(["apply", "-f", "-"])
        .run_with_input(load_quickstart(&namespace))
        .expect_success();
    hub.build_pennant_command()
        .args(["apply", "--all-clusters", "-f", "-"])
        .run_with_input(&pvc_manifest)
        .expect_success();
    for (kind, name) in [
        ("Deployment", "web"),
        ("Service", "web"),
        ("ConfigMap", "settings"),
        ("PersistentVolumeClaim", "data"),
    ] {
        for member in [get_eu_member(), get_us_member()] {
            member.wait_for_object(kind, &namespace, name, |_| true);
        }
    }
    // An unmanaged object with the hub's label, which member controllers can copy from managed
    // ones.
    let labels = &get_eu_member()
        .get_object("Service", &namespace, "web")
        .unwrap()["metadata"]["labels"];
    get_eu_member().apply_objects(json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "theirs", "namespace": namespace, "labels": labels},
    }));
    let prune = |arguments: &[&str]| hub.run_pennant(&[&["prune"], arguments].concat());
    assert_eq!(prune(&["--yes"]).expect_success(), "");

    hub.run_pennant(&["delete", "pvc", "data", "-n", &namespace])
        .expect_success();
    assert_row(
        &prune(&[]).expect_success(),
        &format!("eu PersistentVolumeClaim {namespace}/data yes template is deleted"),
    );
    proxy.close_connections();
    assert_contains_all(
        &prune(&["--yes"]).expect_failure(),
        &["us: ", "nothing was removed"],
    );
    assert!(
        get_eu_member()
            .get_object("PersistentVolumeClaim", &namespace, "data")
            .is_some()
    );
    assert_contains_all(
        &prune(&["pvc/data", "-C", "eu", "--yes"]).expect_success(),
        &["/data removed from eu"],
    );
    assert!(
        get_eu_member()
            .get_object("PersistentVolumeClaim", &namespace, "data")
            .is_none()
    );
    assert!(
        get_us_member()
            .get_object("PersistentVolumeClaim", &namespace, "data")
            .is_some()
    );
    proxy.resume_forwarding();
    assert_contains_all(
        &prune(&["gizmos"]).expect_failure(),
        &["no kind \"gizmos\""],
    );
    // A joined member that is selected by its own kubeconfig is still treated as joined.
    assert_eq!(
        prune(&[
            "--cluster-kubeconfig",
            &get_eu_member().get_kubeconfig_path(),
            "--yes"
        ])
        .expect_success(),
        ""
    );

    let policy = hub
        .get_object("PropagationPolicy", &namespace, "all-regions")
        .unwrap();
    hub.delete_object("PropagationPolicy", &namespace, "all-regions");
    wait_until("prune lists the member objects as unclaimed", || {
        prune(&["-C", "eu", "--yes"])
            .expect_success()
            .matches("see --unclaimed")
            .count()
            == 3
    });
    assert_contains_all(
        &prune(&["deploy", "-C", "eu", "--unclaimed", "--yes"]).expect_success(),
        &["/web removed from eu"],
    );

    // The bindings are deleted, and the stopped controller cannot recreate them.
    hub.kill_controller();
    for binding in hub.list_objects("ResourceBinding", &namespace) {
        hub.delete_object("ResourceBinding", &namespace, binding.name());
    }
    hub.apply_objects(json!({
        "apiVersion": policy["apiVersion"],
        "kind": policy["kind"],
        "spec": policy["spec"],
        "metadata": {"name": "again", "namespace": namespace},
    }));
    assert_row(
        &prune(&["-C", "eu", "--unclaimed", "--yes"]).expect_success(),
        &format!("eu Service {namespace}/web no binding is not created yet"),
    );

    // The templates are deleted too.
    hub.delete_object("Service", &namespace, "web");
    hub.start_controller_manager();
    hub.delete_object("Namespace", "", &namespace);
    hub.delete_object(
        "ClusterResourceBinding",
        "",
        &format!("{namespace}-namespace"),
    );
    hub.wait_for_deletion("Namespace", "", &namespace);
    assert_row(
        &prune(&["ns", "-C", "us", "--yes"]).expect_success(),
        &format!("us Namespace {namespace} no contains --with-contents"),
    );
    assert_contains_all(
        &prune(&["--yes"]).expect_success(),
        &[
            &format!("contains Secret {namespace}/theirs"),
            &format!("Namespace {namespace} removed from us"),
        ],
    );
    assert!(
        get_eu_member()
            .get_object("Service", &namespace, "web")
            .is_none()
            && get_eu_member()
                .get_object("Secret", &namespace, "theirs")
                .is_some()
    );
    assert_eq!(
        get_eu_member()
            .get_object("Namespace", "", &namespace)
            .unwrap()
            .get_metadata_field("deletionTimestamp"),
        ""
    );
    assert_contains_all(
        &prune(&["--with-contents", "--yes"]).expect_success(),
        &[&format!("Namespace {namespace} removed from eu")],
    );
}
