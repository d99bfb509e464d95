//! The life of one Application: installation, upgrades, outages and deletion.

use std::collections::HashSet;

use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use super::ApplicationFixture;
use crate::harness::{
    TcpFaultProxy, TestHub, TestServer, WatchRecorder, assert_stays_true, get_ap_member,
    get_eu_member, get_us_member, wait_until,
};

fn build_values(tag: &str) -> Value {
    let hooks = json!({
        "schema": {"events": "pre-install", "weight": -1},
        "migrate": {"events": "pre-install,pre-upgrade", "delete": "hook-succeeded"},
        "notify": {"events": "post-install"},
        "drain": {"events": "pre-delete"},
        "cleanup": {"events": "post-delete"},
    });
    json!({"tag": tag, "generate": true, "hooks": hooks})
}

/// The name of each Job that was created, in order.
fn list_created_jobs(recorder: &WatchRecorder) -> Vec<String> {
    let mut uids = HashSet::new();
    let jobs = recorder.get_applied_objects().into_iter();
    let jobs = jobs.filter(|job| uids.insert(job.get_metadata_field("uid").to_owned()));
    jobs.map(|job| job.name().to_owned()).collect()
}

#[test]
fn application_runs_hooks_once_on_each_member_and_retains_generated_values() {
    let (eu, us, ap) = (get_eu_member(), get_us_member(), get_ap_member());
    let hub = TestHub::start_without_members();
    let us_proxy = TcpFaultProxy::from_server(us);
    hub.add_member(eu);
    hub.add_member_at_url(us, &us_proxy.format_url());
    hub.add_member(ap);
    let fixture = ApplicationFixture::from_hub(hub);
    let ApplicationFixture { hub, namespace, .. } = &fixture;
    let recorders = [eu, us, ap].map(|member| member.record_watch_events("Job", namespace));
    let read_password = |member: &TestServer| {
        member.get_object("Secret", namespace, "web").unwrap()["data"]["password"].clone()
    };
    fixture.apply_placement(&["eu", "us"]);
    hub.apply_objects(format!(
        "{{apiVersion: policy.karmada.io/v1alpha1, kind: OverridePolicy, metadata: {{name: values, namespace: {namespace}}},
          spec: {{resourceSelectors: [{{apiVersion: pennant.dev/v1alpha1, kind: Application}}], overrideRules: [{{variables: true, overriders:
            {{plaintext: [{{operator: add, path: /spec/values/region, value: '${{cluster.region}}'}}]}}}}]}}}}
---
{{apiVersion: policy.karmada.io/v1alpha1, kind: OverridePolicy, metadata: {{name: objects, namespace: {namespace}}},
          spec: {{resourceSelectors: [{{apiVersion: v1, kind: ConfigMap}}], overrideRules: [{{targetCluster: {{clusterNames: [us]}},
            overriders: {{plaintext: [{{operator: add, path: /data/patched, value: 'yes'}}]}}}}]}}}}"
    ));

    // Pre-hooks run by weight, then the objects are applied, and then the post-hooks run.
    let application =
        hub.apply_objects(fixture.build_application("web", "1.0.0", build_values("1")));
    let install_release = |member: &TestServer, tag: &str| {
        let name = member.name();
        fixture.wait_for_state(&application, name, "Pending", "the pre-install hook Job");
        fixture.wait_for_hook(member, "schema", tag);
        assert_eq!(member.list_objects("Job", namespace).len(), 1);
        fixture.complete_hook(member, "schema", tag);
        fixture.wait_for_hook(member, "migrate", tag);
        assert_eq!(fixture.get_tag(member, "web"), None);
        fixture.complete_hook(member, "migrate", tag);
        fixture.wait_for_hook(member, "notify", tag);
        assert_eq!(fixture.get_tag(member, "web").as_deref(), Some(tag));
        fixture.complete_hook(member, "notify", tag);
        member.wait_for_deletion("Job", namespace, "migrate");
        fixture.wait_for_state(&application, name, "Applied", "")
    };
    for member in [eu, us] {
        let status = install_release(member, "1");
        assert_eq!(
            [&status["chartVersion"], &status["health"]],
            ["1.0.0", "Healthy"]
        );
        let data = &member.get_object("ConfigMap", namespace, "web").unwrap()["data"];
        assert_eq!(data["region"], member.name());
        assert_eq!(data["patched"] == "yes", member.name() == "us");
    }
    let passwords = [eu, us].map(read_password);
    assert_ne!(passwords[0], passwords[1]);

    // A failed hook fails only its member, and deleting the Job runs it again.
    us_proxy.close_connections();
    hub.apply_objects(fixture.build_application("web", "2.0.0", build_values("2")));
    fixture.fail_hook(eu, "migrate", "2");
    let status =
        fixture.wait_for_state(&application, "eu", "Failed", "failed: BackoffLimitExceeded");
    assert_eq!(status["chartVersion"], "1.0.0");
    assert_eq!(fixture.get_tag(eu, "web").unwrap(), "1");
    eu.delete_object("Job", namespace, "migrate");
    fixture.complete_hook(eu, "migrate", "2");
    let status = fixture.wait_for_state(&application, "eu", "Applied", "");
    assert_eq!(status["chartVersion"], "2.0.0");

    // A member that was down runs the upgrade's hook, and a new one runs the installation's.
    us_proxy.resume_forwarding();
    fixture.wait_for_hook(us, "migrate", "2");
    assert_eq!(fixture.get_tag(us, "web").unwrap(), "1");
    fixture.complete_hook(us, "migrate", "2");
    fixture.apply_placement(&["eu", "us", "ap"]);
    install_release(ap, "2");
    fixture.wait_for_state(&application, "us", "Applied", "");
    us.wait_for_deletion("Job", namespace, "migrate");
    assert_eq!([eu, us].map(read_password), passwords);

    // Neither a restart nor a new render with an equal output changes a member.
    let list_versions = || {
        let objects = [eu, us, ap].into_iter().flat_map(|member| {
            ["ConfigMap", "Secret", "Job"].map(|kind| member.list_objects(kind, namespace))
        });
        objects
            .flatten()
            .map(|object| object.resource_version())
            .collect::<Vec<_>>()
    };
    let versions = list_versions();
    fixture.restart_controller(&[]);
    let mut edited = fixture.build_application("web", "2.0.0", build_values("2"));
    edited["spec"]["values"]["unused"] = true.into();
    hub.apply_objects(edited);
    for member in ["eu", "us", "ap"] {
        fixture.wait_for_state(&application, member, "Applied", "");
    }
    assert_stays_true("no member object changes", || list_versions() == versions);
    let installation = ["schema", "migrate", "notify"];
    let expected_jobs = [&["migrate", "migrate"][..], &["migrate"], &[]];
    for (recorder, upgrade) in recorders.iter().zip(expected_jobs) {
        assert_eq!(
            list_created_jobs(recorder),
            [&installation, upgrade].concat()
        );
    }

    // A member that leaves the placement runs the deletion hooks around the deletion of its objects.
    let delete_release = |member: &TestServer| {
        fixture.wait_for_hook(member, "drain", "2");
        assert_eq!(fixture.get_tag(member, "web").as_deref(), Some("2"));
        fixture.complete_hook(member, "drain", "2");
        fixture.wait_for_hook(member, "cleanup", "2");
        assert_eq!(fixture.get_tag(member, "web"), None);
        fixture.complete_hook(member, "cleanup", "2");
    };
    fixture.apply_placement(&["eu", "us"]);
    delete_release(ap);

    // So do the others, even if the hub restarts when only the binding is left.
    hub.delete_object("Application", namespace, "web");
    fixture.wait_for_hook(eu, "drain", "2");
    fixture.restart_controller(&[]);
    assert!(fixture.count_stored_secrets("web") > 0);
    delete_release(eu);
    delete_release(us);
    hub.wait_for_deletion("ResourceBinding", namespace, "web-application.pennant.dev");
    assert_eq!(list_versions(), [0; 0]);
    for recorder in &recorders {
        let jobs = list_created_jobs(recorder);
        assert_eq!(
            jobs.iter().filter(|name| *name == "drain").count(),
            1,
            "{jobs:?}"
        );
    }
    wait_until("the stored renders are deleted", || {
        fixture.count_stored_secrets("web") == 0
    });
}
