//! Propagates many CRDs with their objects on real API servers, and compares with a baseline.
//!
//! `PENNANT_BENCH_KINDS` and `PENNANT_BENCH_MEMBERS` set the sizes. Linux only, because it reads
//! `/proc`.

use std::time::Instant;

use pennant::api::object::ObjectExt;
use pennant::runtime::client::ApiRequest;
use serde_json::{Value, json};

use crate::harness::{TestHub, TestServer, wait_until};
use crate::propagation::fleet::build_apply_closure;
use crate::propagation::{read_cpu_seconds, read_peak_memory_mib, wait_until_writes_stop};
use crate::read_size_variable;

const OBJECTS_PER_KIND: usize = 10;

pub fn run_benchmark() {
    let kind_count = read_size_variable("KINDS", 100);
    let member_count = read_size_variable("MEMBERS", 3);
    let start_members = || {
        (1..=member_count)
            .map(|number| TestServer::start_member(&format!("member{number}")))
            .collect::<Vec<_>>()
    };
    println!("{kind_count} kinds of {OBJECTS_PER_KIND} objects on {member_count} members");
    let mut write_seconds = 0.0;
    let baseline_seconds = measure_propagation_seconds(&start_members(), kind_count, |servers| {
        let start_time = Instant::now();
        apply_objects(servers, kind_count);
        write_seconds = start_time.elapsed().as_secs_f64();
    });
    println!(
        "Baseline: {write_seconds:.2} s until the last write, {baseline_seconds:.2} s until all are read back"
    );

    let hub = TestHub::start_without_members();
    let servers = start_members();
    for server in &servers {
        hub.add_member(server);
    }
    apply_objects(std::slice::from_ref(&hub), kind_count);
    wait_until_writes_stop(|| hub.count_writes());
    let initial_cpu_seconds = read_cpu_seconds(&hub).unwrap();
    let pennant_seconds = measure_propagation_seconds(&servers, kind_count, |_| {
        _ = hub.apply_objects(build_all_clusters_policy(kind_count))
    });
    wait_until_writes_stop(|| hub.count_writes());
    println!(
        "First rollout: {pennant_seconds:.2} s, {:.2} times the baseline of {baseline_seconds:.2} s",
        pennant_seconds / baseline_seconds
    );
    println!(
        "Hub CPU {:.2} s; peak {:.0} MiB",
        read_cpu_seconds(&hub).unwrap() - initial_cpu_seconds,
        read_peak_memory_mib(&hub).unwrap()
    );

    hub.kill_controller();
    let kind = format_kind_name(kind_count - 1);
    let start_time = Instant::now();
    hub.patch_object(&kind, "default", "item-0", json!({"spec": {"size": -1}}));
    hub.restart_controller();
    for server in &servers {
        server.wait_for_object(&kind, "default", "item-0", |object| {
            object["spec"]["size"] == -1
        });
    }
    println!(
        "Restart: a pending edit arrives in {:.2} s",
        start_time.elapsed().as_secs_f64()
    );
}

/// Returns the seconds from calling `trigger` until every server has every object.
fn measure_propagation_seconds(
    servers: &[TestServer],
    kind_count: usize,
    trigger: impl FnOnce(&[TestServer]),
) -> f64 {
    let start_time = Instant::now();
    trigger(servers);
    std::thread::scope(|scope| {
        for server in servers {
            scope.spawn(move || wait_for_objects(server, kind_count));
        }
    });
    start_time.elapsed().as_secs_f64()
}

/// Builds each path itself, since polling discovery would load the server that is measured.
fn wait_for_objects(server: &TestServer, kind_count: usize) {
    for kind_index in 0..kind_count {
        let group = format_api_group(kind_index);
        let plural = format_plural(kind_index);
        let request = ApiRequest::get(format!("/apis/{group}/v1/namespaces/default/{plural}"));
        wait_until(&format!("all {plural} are propagated"), || {
            server
                .send_request(request.clone())
                .is_ok_and(|list| list["items"].as_array().map(Vec::len) == Some(OBJECTS_PER_KIND))
        });
    }
}

/// Applies the CRDs and, once they are served, the custom objects.
fn apply_objects(servers: &[TestServer], kind_count: usize) {
    let apply_to_servers = |objects: Vec<Value>| {
        build_apply_closure(
            servers
                .iter()
                .map(|server| (server, objects.clone()))
                .collect(),
        )()
    };
    apply_to_servers((0..kind_count).map(build_crd).collect());
    apply_to_servers(
        (0..kind_count)
            .flat_map(|kind_index| {
                (0..OBJECTS_PER_KIND).map(move |index| build_custom_object(kind_index, index))
            })
            .collect(),
    );
}

fn format_kind_name(kind_index: usize) -> String {
    format!("Widget{kind_index}")
}

fn format_plural(kind_index: usize) -> String {
    format!("widget{kind_index}s")
}

/// Puts ten kinds in each API group, which is typical of operators.
fn format_api_group(kind_index: usize) -> String {
    format!("operator{}.example.com", kind_index / 10)
}

fn build_crd(kind_index: usize) -> Value {
    let group = format_api_group(kind_index);
    let plural = format_plural(kind_index);
    let schema = json!({
        "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": format_kind_name(kind_index), "plural": plural},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    })
}

fn build_custom_object(kind_index: usize, index: usize) -> Value {
    let metadata = json!({"name": format!("item-{index}"), "namespace": "default"});
    json!({
        "apiVersion": format_api_group(kind_index) + "/v1",
        "kind": format_kind_name(kind_index),
        "metadata": metadata,
        "spec": {"size": index},
    })
}

fn build_all_clusters_policy(kind_count: usize) -> Value {
    let build_selector = |object: &Value, name: &str| {
        json!({
            "apiVersion": object.api_version(),
            "kind": object.kind(),
            "name": name,
        })
    };
    let build_selectors = |kind_index| {
        [
            build_selector(&build_crd(kind_index), build_crd(kind_index).name()),
            build_selector(&build_custom_object(kind_index, 0), ""),
        ]
    };
    let selectors: Vec<_> = (0..kind_count).flat_map(build_selectors).collect();
    json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": "ClusterPropagationPolicy",
        "metadata": {"name": "everywhere"},
        "spec": {"resourceSelectors": selectors, "placement": {"clusterAffinity": {}}},
    })
}
