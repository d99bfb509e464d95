//! The controller on a member, and the password of a retained PersistentVolume.

use pennant::database::replication::labels::STATE;
use rustix::process::Signal;

use super::*;
use crate::harness::{
    BackgroundProcess, assert_stays_true, create_temp_directory, get_eu_member, wait_until,
};

#[test]
fn member_controller_replaces_the_hub_and_fails_over_by_lease() {
    let hub = TestHub::start_with_members();
    let member = get_eu_member();
    let namespace = &hub.create_namespace("controller");
    let definition =
        LEDGER_DEFINITION.replace("    pennant:\n", "    pennant:\n      controller: {}\n");
    hub.apply_objects(definition.as_str());
    hub.apply_objects(build_propagation_policy(namespace, &["eu"]));
    hub.apply_objects(build_database(namespace, "Delete"));
    wait_until_applied(&hub, namespace);
    let has_state = || {
        let stateful_set = member.get_object("StatefulSet", namespace, "books-main");
        stateful_set.unwrap().get_annotation(STATE).is_some()
    };
    let delete_state = || {
        let patch = json!({"metadata": {"annotations": {STATE: null}}});
        member.patch_object("StatefulSet", namespace, "books-main", patch);
    };
    assert_stays_true("the hub does not reconcile the group", || !has_state());
    hub.kill_controller();

    let controller_name = "books-main-controller";
    let deployment = member
        .get_object("Deployment", namespace, controller_name)
        .unwrap();
    let arguments: Vec<String> = serde_json::from_value(
        deployment["spec"]["template"]["spec"]["containers"][0]["args"].clone(),
    )
    .unwrap();
    let start_controller = |host_name: &str| {
        BackgroundProcess::spawn_command(
            member
                .build_pennant_command()
                .args(&arguments)
                .env("HOSTNAME", host_name),
            &create_temp_directory("controller").join("controller.log"),
        )
    };
    let wait_for_holder = |host_name: &str| {
        member.wait_for_object("Lease", namespace, controller_name, |lease| {
            let holder = lease["spec"]["holderIdentity"].as_str();
            holder.is_some_and(|holder| holder.starts_with(host_name))
        })
    };
    let mut active = start_controller("active");
    let lease = wait_for_holder("active");
    assert_eq!(
        lease["metadata"]["ownerReferences"][0]["uid"],
        deployment["metadata"]["uid"]
    );
    wait_until("the controller stores the group's state", has_state);

    let standby = start_controller("standby");
    wait_until("the standby has started", || {
        standby.read_log().contains("waiting for the Lease")
    });
    active.send_signal(Signal::STOP);
    delete_state();
    assert_stays_true("the standby does not reconcile", || !has_state());
    active.send_signal(Signal::CONT);
    wait_until("the controller stores the state again", has_state);
    active.send_signal(Signal::TERM);
    wait_for_holder("standby");
    delete_state();
    wait_until("the standby stores the state", has_state);
    drop(standby);

    hub.restart_controller();
    let password = read_password(member, namespace);
    member.apply_objects(json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": namespace},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "nfs": {"server": "storage.invalid", "path": "/books"},
            "persistentVolumeReclaimPolicy": "Retain",
            "claimRef": {"namespace": namespace, "name": "data-books-main-0"},
        },
    }));
    hub.delete_object(DATABASE_KIND, namespace, "books");
    hub.wait_for_deletion(DATABASE_KIND, namespace, "books");
    member.wait_for_deletion("Deployment", namespace, controller_name);
    assert_eq!(read_password(member, namespace), password);
}
