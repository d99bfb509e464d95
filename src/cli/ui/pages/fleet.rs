//! The Fleet page: the findings of `pennant doctor` that need no probe, and the members by region.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::select_page;
use super::workloads::is_counted_as_healthy;
use crate::api::cluster::{Cluster, ResourceQuantities};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::{ObjectExt, ObjectKey};

use crate::api;
use crate::api::quantity::Quantity;
use crate::cli::clients::{connect_to_member, is_lease_active};
use crate::cli::fleet::doctor::diagnostics::{self, Diagnostic};
use crate::cli::operate::status::view::describe_cluster_error;
use crate::cli::ui::error::{PageError, to_section};
use crate::cli::ui::reader::{CachedObjects, PageReader, index_clusters};
use crate::cli::ui::route::{POLICY_KINDS, build_link};
use crate::propagation::scheduler::format_taint;
use crate::runtime::client::ListQuery;

const PROBLEM_PAGE_SIZE: usize = 10;
const MEMBER_PAGE_SIZE: usize = 120;
const CAPACITY_MAX_AGE: Duration = Duration::from_mins(2);

pub(super) async fn load_fleet(reader: &PageReader) -> anyhow::Result<Value> {
    let namespace = &reader.namespace;
    let (bindings, cluster_objects, policies, rollouts) = tokio::join!(
        reader.list_bindings(),
        reader.list_clusters(namespace),
        reader.list_permitted_objects(&POLICY_KINDS, namespace),
        reader.list_permitted_objects(&[api::ROLLOUT], namespace),
    );
    let bindings = bindings?;
    let members_error = cluster_objects.as_ref().err().map(PageError::from_error);
    let cluster_objects = cluster_objects.unwrap_or_default();
    let problems = collect_problems(&cluster_objects, &bindings, &policies?, &rollouts?);
    let (problems, problem_pager) = select_page(reader, "problems", &problems, PROBLEM_PAGE_SIZE);

    let index = index_clusters(&cluster_objects);
    let mut clusters: Vec<&Cluster> = index.0.values().collect();
    clusters.sort_by_key(|cluster| (cluster.spec.region.is_empty(), &cluster.spec.region));
    let (visible_clusters, member_pager) = select_page(reader, "page", &clusters, MEMBER_PAGE_SIZE);
    let counts = count_member_objects(&bindings);
    let mut regions = Vec::new();
    for chunk in visible_clusters.chunk_by(|a, b| a.spec.region == b.spec.region) {
        let mut members = Vec::new();
        for cluster in chunk {
            let object = cluster_objects
                .iter()
                .find(|object| object.name() == cluster.name);
            let (object_count, healthy_count) =
                counts.get(&*cluster.name).copied().unwrap_or_default();
            members.push(json!({
                "name": cluster.name,
                "isReady": cluster.get_readiness(),
                "mode": cluster.spec.sync_mode,
                "version": cluster.status.kubernetes_version,
                "provider": cluster.spec.provider,
                "labels": cluster.labels,
                "taints": Vec::from_iter(cluster.spec.taints.iter().map(format_taint)),
                "message": describe_cluster_error(cluster),
                "objectCount": object_count,
                "healthyCount": healthy_count,
                "capacity": load_capacity(reader, cluster, object.unwrap_or(&Value::Null)).await,
            }));
        }
        regions.push(json!({"name": chunk[0].spec.region, "members": members}));
    }
    Ok(json!({
        "problems": problems,
        "problemPager": problem_pager,
        "regions": regions,
        "memberPager": member_pager,
        "membersError": members_error,
        "readyCount": clusters.iter().filter(|cluster| cluster.is_ready()).count(),
    }))
}

/// Returns why every status is stale, if no controller holds the Lease.
pub(in crate::cli::ui) async fn describe_inactive_controller(
    reader: &PageReader,
) -> Option<String> {
    if reader.is_tenant {
        return None;
    }
    // Another reader, since a renewal of the Lease must not render the page again.
    let lease_reader = PageReader::new(reader.cache.clone(), BTreeMap::new());
    let leases = lease_reader
        .list_objects(api::LEASE, SYSTEM_NAMESPACE)
        .await
        .ok()?;
    let leases: Vec<Value> = leases.iter().map(|lease| lease.parse_object()).collect();
    let now = Timestamp::now();
    if leases.is_empty() || leases.iter().any(|lease| is_lease_active(lease, now)) {
        return None;
    }
    let mut findings = Vec::new();
    diagnostics::check_leases(&leases, now, &mut findings);
    findings
        .pop()
        .map(|finding| format!("{}. {}", finding.problem, finding.remedy))
}

/// Errors come first. Findings that differ only in their member are merged.
fn collect_problems(
    clusters: &[Value],
    bindings: &CachedObjects,
    policies: &CachedObjects,
    rollouts: &CachedObjects,
) -> Vec<Value> {
    let mut findings = Vec::new();
    for cluster in clusters {
        diagnostics::check_member_status(cluster.clone(), Timestamp::now(), &mut findings);
    }
    let member_finding_count = findings.len();
    diagnostics::check_policies(
        &Vec::from_iter(policies.iter().map(|policy| policy.parse_object())),
        &mut findings,
    );
    let undecodable = bindings
        .iter()
        .filter(|object| object.as_binding().is_none());
    let undecodable: Vec<ObjectKey> = undecodable.map(|object| object.key.clone()).collect();
    diagnostics::check_bindings(
        bindings.iter().filter_map(|object| object.as_binding()),
        &undecodable,
        &mut findings,
    );
    let stopped_rollouts: Vec<_> = rollouts
        .iter()
        .filter(|object| {
            object
                .as_rollout()
                .is_none_or(|rollout| rollout.status.phase.has_stopped())
        })
        .collect();
    diagnostics::check_rollouts(
        &Vec::from_iter(
            stopped_rollouts
                .iter()
                .map(|rollout| rollout.parse_object()),
        ),
        &mut findings,
    );

    let keys_by_subject: HashMap<String, &ObjectKey> = policies
        .iter()
        .chain(stopped_rollouts)
        .map(|object| (object.key.to_string(), &object.key))
        .collect();
    let mut groups: indexmap::IndexMap<(String, &str, &str), Vec<Value>> =
        indexmap::IndexMap::new();
    for (
        index,
        Diagnostic {
            severity,
            subject,
            problem,
            remedy,
        },
    ) in findings.iter().enumerate()
    {
        let link = keys_by_subject.get(subject).map(|key| build_link(key));
        groups
            .entry((severity.to_string(), problem.as_str(), remedy.as_str()))
            .or_default()
            .push(json!({
                "name": subject,
                "member": subject.strip_prefix("member "),
                "isAboutWorkloads": index >= member_finding_count && link.is_none(),
                "link": link,
            }));
    }
    groups.sort_by(|a, _, b, _| a.0.cmp(&b.0));
    let describe_group = |((severity, problem, remedy), subjects): (
        (String, &str, &str),
        Vec<Value>,
    )| {
        json!({"severity": severity, "problem": problem, "remedy": remedy, "subjects": subjects})
    };
    groups.into_iter().map(describe_group).collect()
}

/// Counts each member's objects, and those that are healthy. Automatic Namespaces are omitted.
fn count_member_objects(bindings: &CachedObjects) -> HashMap<&str, (usize, usize)> {
    // Equal lists of names share one allocation, so most bindings add to the same few entries.
    let mut counts_by_list = HashMap::new();
    for (template, binding) in bindings.iter().filter_map(|object| object.as_binding()) {
        if api::NAMESPACE.matches_key(template) && binding.spec.policy.is_none() {
            continue;
        }
        for group in &binding.status.clusters {
            let names: &[String] = &group.names;
            let entry = counts_by_list
                .entry(std::ptr::from_ref(names))
                .or_insert((names, 0, 0));
            entry.1 += 1;
            entry.2 += usize::from(is_counted_as_healthy(group.state, group.health));
        }
    }
    let mut counts = HashMap::<&str, (usize, usize)>::new();
    for (names, object_count, healthy_count) in counts_by_list.into_values() {
        for name in names {
            let entry = counts.entry(name).or_default();
            *entry = (entry.0 + object_count, entry.1 + healthy_count);
        }
    }
    counts
}

fn describe_quantities(quantities: &ResourceQuantities) -> Value {
    quantities
        .iter()
        .map(|(name, quantity)| (name.clone(), quantity.to_f64()))
        .collect()
}

/// Uses the hub's summary, which exists only while a placement needs it, and otherwise sums the
/// member's nodes.
async fn load_capacity(reader: &PageReader, cluster: &Cluster, object: &Value) -> Value {
    if let Some(summary) = &cluster.status.resource_summary {
        return json!({
            "nodeCount": cluster.status.node_summary.as_ref().map(|nodes| nodes.total_num),
            "allocatable": describe_quantities(&summary.allocatable),
            "allocated": describe_quantities(&summary.allocated),
        });
    }
    if reader.is_tenant || !cluster.is_ready() {
        return Value::Null;
    }
    let (hub, object) = (reader.get_hub().clone(), object.clone());
    let load = move || async move {
        let member = connect_to_member(&hub, &object).await?;
        let query = ListQuery::new(api::NODE);
        let decode = |json: &str| Ok(query.decode_object(json)?["status"]["allocatable"].clone());
        let (nodes, _) = member.list_and_decode_objects(&query, decode).await?;
        let sum_resource = |name: &str| -> f64 {
            nodes
                .iter()
                .filter_map(|node| Quantity::from_json(&node[name]).ok())
                .map(Quantity::to_f64)
                .sum()
        };
        Ok(
            json!({"nodeCount": nodes.len(), "allocatable": {"cpu": sum_resource("cpu"), "memory": sum_resource("memory")}}),
        )
    };
    let result = reader
        .load_memoized(
            format!("capacity/{}", cluster.name),
            CAPACITY_MAX_AGE,
            Duration::ZERO,
            load,
        )
        .await;
    to_section(result.map(|capacity| Value::clone(&capacity)))
}
