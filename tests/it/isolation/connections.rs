//! Connections to members: open files and slow links.
#![cfg(target_os = "linux")]

use pennant::api::object::ObjectExt;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};

use crate::harness::{
    TcpFaultProxy, TestHub, TestServer, get_eu_member, get_us_member, wait_until,
};

fn build_config_map(namespace: &str, name: &str, value: &str) -> Value {
    let metadata = json!({"namespace": namespace, "name": name});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"value": value}})
}

#[test]
fn hub_converges_with_few_open_files_and_a_slow_link() {
    const LARGE_OBJECT_COUNT: usize = 12;
    let hub = TestHub::start_without_members();
    let pid = hub.lock_controller().as_ref().unwrap().pid();
    let file_limit = Rlimit {
        current: Some(48),
        maximum: Some(48),
    };
    prlimit(
        Pid::from_raw(pid.cast_signed()),
        Resource::Nofile,
        file_limit,
    )
    .unwrap();
    let proxy = TcpFaultProxy::from_server(get_us_member());
    hub.add_member(get_eu_member());
    hub.add_member_at_url(get_us_member(), &proxy.format_url());
    let namespace = hub.create_namespace("connections");
    let apply_config_maps = |prefix: &str, count: usize, value: &str| {
        let build_object =
            |index| build_config_map(&namespace, &format!("{prefix}-{index}"), value);
        hub.apply_objects((0..count).map(build_object).collect::<Vec<_>>());
    };
    apply_config_maps("small", 80, "1");
    hub.apply_objects(json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": "PropagationPolicy",
        "metadata": {"namespace": namespace, "name": "all"},
        "spec": {"resourceSelectors": [{"apiVersion": "v1", "kind": "ConfigMap"}], "placement": {}},
    }));
    let count_objects = |member: &TestServer, prefix: &str| {
        let objects = member.list_objects("ConfigMap", &namespace);
        objects
            .iter()
            .filter(|object| object.name().starts_with(prefix))
            .count()
    };
    for member in [get_eu_member(), get_us_member()] {
        wait_until("the small objects arrive", || {
            count_objects(member, "small") == 80
        });
    }

    // At this rate the large objects need more than a minute, which the edit must not wait for.
    proxy.limit_bandwidth(40_000);
    apply_config_maps("large", LARGE_OBJECT_COUNT, &"x".repeat(250_000));
    wait_until("the large objects reach eu", || {
        count_objects(get_eu_member(), "large") == LARGE_OBJECT_COUNT
    });
    apply_config_maps("small", 1, "2");
    get_us_member().wait_for_object("ConfigMap", &namespace, "small-0", |object| {
        object["data"]["value"] == "2"
    });
    assert!(count_objects(get_us_member(), "large") < LARGE_OBJECT_COUNT / 2);
    proxy.resume_forwarding();
    wait_until("the large objects reach us", || {
        count_objects(get_us_member(), "large") == LARGE_OBJECT_COUNT
    });
    let log = hub.read_log();
    assert!(!log.contains("not ready") && !log.contains("Too many open files"));
}
