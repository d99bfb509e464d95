//! Measures what large objects, many policies and an expensive tenant cost, on real API servers.
//! Linux only, because CPU and memory usage are read from `/proc`.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::{TestHub, TestServer, wait_until};
use crate::propagation::fleet::build_apply_closure;
use crate::propagation::workload::build_policy;
use crate::propagation::{read_peak_memory_mib, wait_until_writes_stop};
use crate::scale::{measure_convergence_seconds, wait_until_cpu_is_idle};
use crate::{compute_percentile, read_size_variable};

const LARGE_OBJECT_BYTES: usize = 1_000_000;
const SAMPLE_COUNT: usize = 20;
const EDIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Starts a hub that propagates the ConfigMaps of the namespace `shop`.
fn start_fleet(member_count: usize) -> (TestHub, Vec<TestServer>) {
    let hub = TestHub::start_without_members();
    let members: Vec<_> = (1..=member_count)
        .map(|number| TestServer::start_member(&format!("member{number}")))
        .collect();
    for member in &members {
        hub.add_member(member);
    }
    for name in ["shop", "tenant"] {
        hub.apply_objects(
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}),
        );
    }
    hub.apply_objects(build_propagation_policy("shop", "all", ""));
    (hub, members)
}

fn build_config_map(namespace: &str, name: &str, value: &str) -> Value {
    let metadata = json!({"namespace": namespace, "name": name});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"value": value}})
}

/// An empty `template_name` selects all ConfigMaps.
fn build_selectors(template_name: &str) -> Value {
    json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": template_name}])
}

fn build_propagation_policy(namespace: &str, name: &str, template_name: &str) -> Value {
    let spec = json!({"resourceSelectors": build_selectors(template_name), "placement": {}});
    build_policy(
        "PropagationPolicy",
        json!({"namespace": namespace, "name": name}),
        spec,
    )
}

fn build_tenant_override(name: &str, template_name: &str, overriders: Value) -> Value {
    let spec = json!({
        "resourceSelectors": build_selectors(template_name),
        "overrideRules": [{"overriders": overriders}],
    });
    build_policy(
        "OverridePolicy",
        json!({"namespace": "tenant", "name": name}),
        spec,
    )
}

/// Returns the seconds until the ConfigMap `name` in `shop` has `value` on `member`, or `None`
/// after [`EDIT_TIMEOUT`].
fn measure_edit(hub: &TestHub, member: &TestServer, name: &str, value: &str) -> Option<f64> {
    let start_time = Instant::now();
    hub.apply_objects(build_config_map("shop", name, value));
    while start_time.elapsed() < EDIT_TIMEOUT {
        let object = member.get_object("ConfigMap", "shop", name);
        if object.is_some_and(|object| object["data"]["value"] == value) {
            return Some(start_time.elapsed().as_secs_f64());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    None
}

/// Measures peak memory with ConfigMaps of 1 MB on two members, before and after a restart.
pub fn measure_large_objects() {
    let object_count = read_size_variable("OBJECTS", 200);
    let (hub, members) = start_fleet(2);
    let count_writes = |member: &TestServer| member.count_resource_writes("configmaps") as usize;
    let initial_counts: Vec<_> = members.iter().map(count_writes).collect();
    let build_object = |index: usize| {
        let value = format!("{index:010}").repeat(LARGE_OBJECT_BYTES / 10);
        build_config_map("shop", &format!("large-{index}"), &value)
    };
    build_apply_closure(vec![(&hub, (0..object_count).map(build_object).collect())])();
    for (member, initial_count) in members.iter().zip(initial_counts) {
        measure_convergence_seconds(&hub, || {
            count_writes(member) >= initial_count + object_count
        });
    }
    let total_mib = (object_count * LARGE_OBJECT_BYTES) as f64 / f64::from(1 << 20);
    let print_peak_memory = |phase| {
        wait_until_cpu_is_idle(&hub);
        let peak_mib = read_peak_memory_mib(&hub).unwrap();
        println!(
            "{phase}: peak {peak_mib:.0} MiB, {:.2} x their size",
            peak_mib / total_mib
        );
    };
    println!("{object_count} ConfigMaps of 1 MB on 2 members");
    print_peak_memory("First rollout");
    hub.restart_controller();
    measure_edit(&hub, &members[0], "large-0", "restart").unwrap();
    print_peak_memory("Restart");
}

/// Measures the CPU time of the hub's API server and etcd for a new template, with and without
/// policies in another namespace.
pub fn measure_first_write() {
    let policy_count = read_size_variable("POLICIES", 4000);
    let (hub, members) = start_fleet(1);
    let measure_cpu_ms = |prefix: &str| {
        wait_until_writes_stop(|| hub.count_writes());
        let initial_seconds = hub.read_server_cpu_seconds().unwrap();
        for index in 0..SAMPLE_COUNT {
            measure_edit(&hub, &members[0], &format!("{prefix}-{index}"), "1").unwrap();
        }
        (hub.read_server_cpu_seconds().unwrap() - initial_seconds) * 1000.0 / SAMPLE_COUNT as f64
    };
    measure_cpu_ms("warm-up");
    let baseline_ms = measure_cpu_ms("baseline");
    let build_policy_pair = |index| {
        let name = format!("app-{index}");
        let overriders =
            json!({"plaintext": [{"operator": "add", "path": "/data/x", "value": "1"}]});
        [
            build_propagation_policy("tenant", &name, &name),
            build_tenant_override(&name, &name, overriders),
        ]
    };
    build_apply_closure(vec![(
        &hub,
        (0..policy_count / 2).flat_map(build_policy_pair).collect(),
    )])();
    let loaded_ms = measure_cpu_ms("loaded");
    println!(
        "Server CPU for a first write: {baseline_ms:.1} ms alone, {loaded_ms:.1} ms beside \
         {policy_count} policies; ratio {:.1}",
        loaded_ms / baseline_ms
    );
}

/// Measures edits while every render of another namespace exhausts its budget.
pub fn measure_edit_beside_expensive_tenant() {
    const TEMPLATE_COUNT: usize = 20;
    let (hub, members) = start_fleet(1);
    measure_edit(&hub, &members[0], "settings", "initial").unwrap();
    // The entries cycle through more documents than a render keeps parsed.
    const DOCUMENT_COUNT: usize = 40;
    let document: String = (0..800)
        .map(|index| format!("key{index}: {{a: 1, b: [x, y]}}\n"))
        .collect();
    let build_entry = |index: usize| {
        let edit = json!({"operator": "replace", "subPath": "/key0/a", "value": index + 2});
        json!({"fieldPath": format!("/data/file{}", index % DOCUMENT_COUNT), "yaml": [edit]})
    };
    let overriders = json!({"fieldOverrider": (0..5000).map(build_entry).collect::<Value>()});
    hub.apply_objects(build_tenant_override("expensive", "", overriders));
    let apply_tenant_template = |index: usize| {
        let name = format!("large-{}", index % TEMPLATE_COUNT);
        let mut template = build_config_map("tenant", &name, &index.to_string());
        for file_index in 0..DOCUMENT_COUNT {
            template["data"][format!("file{file_index}")] = document.as_str().into();
        }
        hub.apply_objects(template);
    };
    (0..TEMPLATE_COUNT).for_each(apply_tenant_template);
    hub.apply_objects(build_propagation_policy("tenant", "all", ""));
    let measure_sample = |index: usize| {
        apply_tenant_template(TEMPLATE_COUNT + index);
        std::thread::sleep(Duration::from_millis(200));
        measure_edit(&hub, &members[0], "settings", &index.to_string())
    };
    let Some(samples) = (0..SAMPLE_COUNT)
        .map(measure_sample)
        .collect::<Option<Vec<_>>>()
    else {
        return println!("An edit did not arrive within {} s", EDIT_TIMEOUT.as_secs());
    };
    let [median, maximum] =
        [0.5, 1.0].map(|quantile| compute_percentile(samples.clone(), quantile).unwrap());
    println!(
        "An edit beside {TEMPLATE_COUNT} expensive templates: median {median:.2} s, maximum {maximum:.2} s"
    );
    wait_until("the tenant's render exceeds its CPU time", || {
        hub.get_object("ResourceBinding", "tenant", "large-0-configmap")
            .is_some_and(|binding| binding["status"].to_string().contains("CPU time"))
    });
}
