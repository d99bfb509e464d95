//! `pennant app adopt`, for releases that the real helm installed.

use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use super::sources::{run_in_namespace, wait_for_setting};
use super::{CHART_PATH, assert_contains_all, build_policy};
use crate::fleet_commands::docs_examples::parse_documented_arguments;
use crate::harness::{CommandRunner, TestHub, TestServer, get_eu_member, get_us_member};

/// The parts of a release's objects that an adoption must not change.
fn read_release_state(member: &TestServer, namespace: &str) -> Vec<Value> {
    let read_state = |kind| {
        let object = member.wait_for_object(kind, namespace, "web", |_| true);
        json!([object["metadata"]["uid"], object["spec"], object["data"]])
    };
    ["Secret", "ConfigMap", "Deployment"].map(read_state).into()
}

fn install_release(server: &TestServer, namespace: &str, values: &str) {
    server
        .run_helm(&[
            "install",
            "web",
            CHART_PATH,
            "-n",
            namespace,
            "--create-namespace",
            "--set",
            values,
        ])
        .expect_success();
}

fn list_releases(server: &TestServer, namespace: &str) -> String {
    server
        .run_helm(&["list", "--short", "-n", namespace])
        .expect_success()
}

pub fn check_adoption_from_members(hub: &TestHub) {
    let namespace = "legacy";
    let members = [get_eu_member(), get_us_member()];
    for member in members {
        install_release(
            member,
            namespace,
            &format!(
                "token=hunter2,hasHook=true,removable=10485760,greeting={}",
                member.name()
            ),
        );
    }
    let installed = members.map(|member| read_release_state(member, namespace));
    let installed_hook = members[0]
        .get_object("ConfigMap", namespace, "web-hook")
        .unwrap();
    let run_example = |command: &str| {
        let arguments = parse_documented_arguments("helm", command);
        hub.build_pennant_command()
            .args(arguments)
            .run_to_completion()
            .expect_success()
    };
    assert_eq!(
        run_example("pennant app adopt web -n legacy"),
        "The application renders the release's objects unchanged on eu, us.\n"
    );
    let diff = run_in_namespace(
        hub,
        namespace,
        "app adopt web --set greeting=new,token=hunter2,hasHook=true",
    )
    .expect_success();
    assert_contains_all(&diff, &["-   greeting: eu", "+   greeting: new"]);
    assert_eq!(hub.get_object("Application", namespace, "web"), None);

    run_example("pennant app adopt web -n legacy --yes");
    assert_eq!(
        members.map(|member| read_release_state(member, namespace)),
        installed
    );
    assert_eq!(list_releases(members[0], namespace), "");
    let application = hub.get_object("Application", namespace, "web").unwrap();
    assert!(!application.to_string().contains("hunter2"));

    assert_eq!(
        application.get_annotation("work.karmada.io/conflict-resolution"),
        None
    );
    run_in_namespace(hub, namespace, "wait application/web --for applied").expect_success();
    let hook = members[0]
        .get_object("ConfigMap", namespace, "web-hook")
        .unwrap();
    assert_eq!(hook["metadata"]["uid"], installed_hook["metadata"]["uid"]);
    assert_eq!(hook.iter_managed_fields().count(), 2, "a hook ran: {hook}");

    // An interrupted command leaves some members' records for the next run.
    let record = json!({"metadata": {"labels": {"owner": "helm"}}});
    members[1].patch_object("Secret", namespace, "sh.helm.release.v1.web.v1", record);
    let list_policies = || {
        let policies = hub.list_objects("PropagationPolicy", namespace).into_iter();
        Vec::from_iter(policies.map(|mut policy| policy["spec"].take()))
    };
    let policies = list_policies();
    run_example("pennant app adopt web -n legacy --yes");
    assert_eq!(list_policies(), policies);
    assert_eq!(list_releases(members[1], namespace), "");

    // A field that helm set is removed when the chart stops rendering it.
    let command = format!(
        "app apply web --chart {CHART_PATH} --set greeting=new,removable=null,hasHook=true"
    );
    run_in_namespace(hub, namespace, &command).expect_success();
    let settings = wait_for_setting(members[0], namespace, "web", "greeting", "new");
    assert_eq!(settings["data"]["removable"], Value::Null);
    wait_for_setting(members[0], namespace, "web-hook", "greeting", "new");
    assert_eq!(
        read_release_state(members[0], namespace)[0],
        installed[0][0]
    );
}

pub fn check_adoption_from_hub(hub: &TestHub) {
    let namespace = &hub.create_namespace("on-hub");
    let placement = json!({"placement": {"clusterAffinity": {"clusterNames": ["eu"]}}});
    for kind in ["Secret", "ConfigMap", "Deployment"] {
        hub.apply_objects(build_policy(
            "PropagationPolicy",
            namespace,
            kind,
            placement.clone(),
        ));
    }
    install_release(hub, namespace, "greeting=hub");
    let installed = read_release_state(get_eu_member(), namespace);
    let output = run_in_namespace(hub, namespace, "app adopt web --yes").expect_success();
    assert_contains_all(&output, &["release web adopted"]);
    assert_eq!(read_release_state(get_eu_member(), namespace), installed);
    assert_eq!(hub.get_object("Deployment", namespace, "web"), None);
    assert_eq!(list_releases(hub, namespace), "");
    let policy = hub
        .get_object("PropagationPolicy", namespace, "secret")
        .unwrap();
    assert_ne!(
        policy["spec"]["preserveResourcesOnDeletion"],
        true,
        "{}",
        policy.name()
    );
    assert_eq!(
        get_us_member().get_object("Deployment", namespace, "web"),
        None
    );
}
