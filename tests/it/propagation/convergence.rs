//! After any sequence of edits and faults, the objects on every member equal an offline render.
//!
//! `PENNANT_SEED` sets the random seed and `PENNANT_STEPS` the number of edits.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use pennant::api::gateway::REGISTRATION_ANNOTATION;
use pennant::api::labels::CLUSTER_NAMESPACE;
use pennant::runtime::client::ApiRequest;

use super::*;
use crate::harness::{
    FaultMode, HttpFaultProxy, TcpFaultProxy, WatchRecorder, contains_fields,
    create_temp_directory, is_forced_pull_member, run_pennant, wait_until,
};

const NAMESPACE: &str = "shop";
/// The namespace of invalid and expensive objects.
const TENANT_NAMESPACE: &str = "tenant";
const REGIONS: [&str; 3] = ["eu", "us", "ap"];
const PULL_MEMBER: &str = "us";
const KINDS: [&str; 2] = ["ConfigMap", "Deployment"];
/// The number of edits between two faults.
const EDITS_PER_ROUND: u64 = 24;

#[derive(Clone, Copy)]
enum InjectedFault {
    MemberDisconnected,
    MemberNetworkStalled,
    MemberSuspended,
    MemberSlow,
    MemberThrottles,
    MemberRestartsAndWatchesExpire,
    TokenRevoked,
    HubDown,
    HubRestarts,
    ApiServerRestarts,
    ApiServerRestartsAndWatchesExpire,
    UndecodableObjects,
    RenderExceedsBudget,
    MemberLinkSlow,
    LoadBalancerClosesWatches,
    HubRestartsDuringSafetyDelay,
    SecondHub,
}

const FAULTS: [InjectedFault; 17] = [
    InjectedFault::MemberDisconnected,
    InjectedFault::HubRestarts,
    InjectedFault::SecondHub,
    InjectedFault::UndecodableObjects,
    InjectedFault::MemberSlow,
    InjectedFault::ApiServerRestartsAndWatchesExpire,
    InjectedFault::MemberNetworkStalled,
    InjectedFault::LoadBalancerClosesWatches,
    InjectedFault::TokenRevoked,
    InjectedFault::RenderExceedsBudget,
    InjectedFault::MemberThrottles,
    InjectedFault::ApiServerRestarts,
    InjectedFault::MemberLinkSlow,
    InjectedFault::MemberSuspended,
    InjectedFault::HubRestartsDuringSafetyDelay,
    InjectedFault::MemberRestartsAndWatchesExpire,
    InjectedFault::HubDown,
];

fn read_env_integer(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// A member that the hub reaches through `tcp_proxy` and then `http_proxy`. The agent of a pull
/// member is between the two.
struct ProxiedMember {
    server: TestServer,
    http_proxy: HttpFaultProxy,
    tcp_proxy: TcpFaultProxy,
    is_pull: bool,
}

impl ProxiedMember {
    fn start_server(name: &str, gateway_port: u16) -> Self {
        let server = TestServer::start_member(name);
        let protocol = if name == "ap" { "http/1.1" } else { "h2" };
        let http_proxy = HttpFaultProxy::start_with_protocols(&server, &[protocol]);
        let is_pull = name == PULL_MEMBER || is_forced_pull_member(name);
        Self {
            tcp_proxy: TcpFaultProxy::from_port(if is_pull {
                gateway_port
            } else {
                http_proxy.port()
            }),
            is_pull,
            http_proxy,
            server,
        }
    }

    fn start_recorders(&self) -> [WatchRecorder; 2] {
        KINDS.map(|kind| self.server.record_watch_events(kind, NAMESPACE))
    }
}

#[track_caller]
fn assert_history_invariants(recorders: &[WatchRecorder]) {
    for recorder in recorders {
        assert!(
            recorder
                .get_applied_objects()
                .iter()
                .all(|object| object.get_label("signed") == Some("yes")),
            "a member received a template without its overrides"
        );
        assert!(
            recorder
                .get_deleted_objects()
                .iter()
                .all(|object| object.name() != "sentinel"),
            "the sentinel object was deleted"
        );
    }
}

/// Sets `fault_mode`, calls `trigger`, and waits until the fault affects a request.
fn trigger_http_fault(http_proxy: &HttpFaultProxy, fault_mode: FaultMode, trigger: impl FnOnce()) {
    let initial_count = http_proxy.get_fault_count();
    http_proxy.set_fault_mode(fault_mode);
    trigger();
    wait_until("the proxy injects the fault", || {
        http_proxy.get_fault_count() > initial_count
    });
}

/// Makes `server` close the hub's watches with status 410. The watches are blocked while
/// `modify_objects` runs, and a restart then discards the watch history since the hub's list.
fn expire_watches(
    server: &TestServer,
    http_proxy: &HttpFaultProxy,
    mut modify_objects: impl FnMut(),
) {
    let initial_count = http_proxy.get_expired_watch_count();
    // The hub cancels a watch that is blocked for too long, so a slow restart needs a retry.
    wait_until("a watch expires", || {
        trigger_http_fault(http_proxy, FaultMode::BlockWatches, || ());
        modify_objects();
        server.restart_api_server();
        http_proxy.set_fault_mode(FaultMode::PassThrough);
        let unblock_time = Instant::now();
        wait_until("a watch expires or 10 s elapse", || {
            http_proxy.get_expired_watch_count() > initial_count
                || unblock_time.elapsed() > Duration::from_secs(10)
        });
        http_proxy.get_expired_watch_count() > initial_count
    });
}

fn build_namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

/// Builds the override that labels every member object.
fn build_signing_override() -> Value {
    let label_overrider =
        json!({"labelsOverrider": [{"operator": "add", "value": {"signed": "yes"}}]});
    let spec = json!({
        "resourceSelectors": KINDS.map(build_kind_selector),
        "overrideRules": [{"overriders": label_overrider}],
    });
    build_policy("OverridePolicy", "", "sign", spec)
}

/// Builds an override of the tenant's ConfigMaps.
fn build_tenant_override(overriders: Value) -> Value {
    let spec = json!({
        "resourceSelectors": [build_kind_selector("ConfigMap")],
        "overrideRules": [{"overriders": overriders}],
    });
    build_policy("OverridePolicy", TENANT_NAMESPACE, "fault", spec)
}

/// Builds a policy and a template that are nested deeper than the hub decodes.
fn build_undecodable_objects() -> Vec<Value> {
    let nested = (0..130).fold(json!("x"), |value, _| json!([value]));
    let overriders =
        json!({"plaintext": [{"operator": "add", "path": "/data/x", "value": nested}]});
    let template = json!({
        "apiVersion": "apps/v1",
        "kind": "ControllerRevision",
        "metadata": {"namespace": TENANT_NAMESPACE, "name": "fault"},
        "revision": 1,
        "data": {"nested": nested},
    });
    let selectors = [
        build_name_selector(&template),
        build_kind_selector("ConfigMap"),
    ];
    vec![
        build_tenant_override(overriders),
        build_propagation_policy(TENANT_NAMESPACE, "fault", &selectors, &[]),
        build_config_map(TENANT_NAMESPACE, "fault", "1"),
        template,
    ]
}

/// Builds a template whose YAML aliases expand to more than a render may produce.
fn build_expensive_objects() -> Vec<Value> {
    let mut document = format!("a0: &a0 {}\n", "x".repeat(1000));
    for level in 1..=4 {
        let aliases = vec![format!("*a{}", level - 1); 10].join(", ");
        document += &format!("a{level}: &a{level} [{aliases}]\n");
    }
    let edit = json!({"operator": "add", "subPath": "/b", "value": 1});
    let selectors = [build_kind_selector("ConfigMap")];
    vec![
        build_tenant_override(
            json!({"fieldOverrider": [{"fieldPath": "/data/value", "yaml": [edit]}]}),
        ),
        build_propagation_policy(TENANT_NAMESPACE, "fault", &selectors, &[]),
        build_config_map(TENANT_NAMESPACE, "fault", &document),
    ]
}

/// Another hub that has joined `member`. It propagates a ConfigMap of its own, and one with the
/// sentinel's name.
fn start_second_hub(member: &TestServer) -> TestHub {
    let hub = TestHub::start_without_members();
    hub.add_member(member);
    for namespace in [NAMESPACE, "second"] {
        hub.apply_objects(vec![
            build_namespace(namespace),
            build_propagation_policy(namespace, "all", &[build_kind_selector("ConfigMap")], &[]),
            build_config_map(namespace, "sentinel", "second"),
        ]);
    }
    wait_for_value(member, "second", "sentinel", "second");
    wait_for_sync_state(
        &hub,
        NAMESPACE,
        "sentinel-configmap",
        member.name(),
        "Conflict",
    );
    hub
}

struct ConvergenceFixture {
    hub: TestHub,
    /// A hub that shares the first member, and its object there. Both remain until the end.
    second_hub: Option<(TestHub, Value)>,
    /// The tenant's objects that the current fault has created.
    tenant_objects: Vec<Value>,
    /// The proxy between `pennant hub` and its API server.
    http_proxy: HttpFaultProxy,
    members: [ProxiedMember; 3],
    /// The watch events of each member since its last start.
    recorders: [[WatchRecorder; 2]; 3],
    random: Rng,
    edit_count: u64,
}

const FAILURE_THRESHOLD_FLAG: &str = "--cluster-failure-threshold=2s";

fn build_hub_flags(kubeconfig: &str) -> [&str; 5] {
    let frequency = "--cluster-status-update-frequency=500ms";
    [
        "--leader-elect=false",
        frequency,
        FAILURE_THRESHOLD_FLAG,
        "--kubeconfig",
        kubeconfig,
    ]
}

impl ConvergenceFixture {
    fn from_seed(seed: u64) -> Self {
        let server = TestServer::start_hub();
        let http_proxy = HttpFaultProxy::from_server(&server);
        let kubeconfig = server.write_kubeconfig_for_url(&http_proxy.format_url());
        let hub = TestHub::start_with_gateway(server, &build_hub_flags(&kubeconfig));
        let members = REGIONS.map(|name| ProxiedMember::start_server(name, hub.get_gateway_port()));
        let recorders = members.each_ref().map(ProxiedMember::start_recorders);
        let fixture = Self {
            hub,
            second_hub: None,
            tenant_objects: Vec::new(),
            http_proxy,
            members,
            recorders,
            random: Rng::with_seed(seed),
            edit_count: 0,
        };
        fixture.install_base_objects();
        fixture
    }

    fn restart_controller(&self) {
        self.hub.restart_controller_with_flags(&build_hub_flags(
            &self
                .hub
                .write_kubeconfig_for_url(&self.http_proxy.format_url()),
        ));
    }

    /// Installs an override that labels every member object, and a sentinel ConfigMap that no
    /// edit deletes or reschedules.
    fn install_base_objects(&self) {
        let sentinel = build_config_map(NAMESPACE, "sentinel", "1");
        let mut sentinel_policy = build_propagation_policy(
            NAMESPACE,
            "sentinel",
            &[build_name_selector(&sentinel)],
            &[],
        );
        sentinel_policy["spec"]["priority"] = 100.into();
        self.hub.apply_objects(vec![
            build_namespace(NAMESPACE),
            build_namespace(TENANT_NAMESPACE),
            build_signing_override(),
        ]);
        self.hub.apply_objects(vec![sentinel_policy, sentinel]);
        for member in &self.members {
            let tcp_url = member.tcp_proxy.format_url();
            if member.is_pull {
                self.hub.register_pull_member(
                    &member.server,
                    &member.http_proxy.format_url(),
                    &tcp_url,
                );
                self.hub.wait_until_ready(member.server.name());
            } else {
                self.hub.add_member_at_url(&member.server, &tcp_url);
            }
            wait_until("the member has the initial sentinel", || {
                self.approve_reverts();
                let sentinel = member.server.get_object("ConfigMap", NAMESPACE, "sentinel");
                sentinel.is_some_and(|sentinel| sentinel["data"]["value"] == "1")
            });
        }
    }

    /// Lets the hub overwrite the member objects that it has reported as newer so far.
    fn approve_reverts(&self) {
        // A failure, such as a conflict with the hub's own write, is retried by the caller.
        self.hub.run_pennant(&["revert", "--all", "-n", NAMESPACE]);
    }

    fn choose_value<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.random.usize(..choices.len())]
    }

    fn generate_selectors(&mut self) -> Vec<Value> {
        let generate_selector = |kind: &str, fixture: &mut Self| {
            let mut selector = build_kind_selector(kind);
            match fixture.random.u8(..4) {
                0 => selector["name"] = format!("t{}", fixture.random.u8(..6)).into(),
                1 => {
                    selector["labelSelector"] =
                        json!({"matchLabels": {"tier": fixture.choose_value(&["a", "b"])}})
                }
                _ => {}
            }
            selector
        };
        KINDS
            .iter()
            .map(|kind| generate_selector(kind, self))
            .collect()
    }

    fn generate_affinity(&mut self) -> Value {
        match self.random.u8(..4) {
            0 => json!({"clusterNames": []}),
            1 => build_region_affinity(self.choose_value(&REGIONS)),
            2 => json!({"exclude": [self.choose_value(&REGIONS)]}),
            _ => {
                json!({"clusterNames": [self.choose_value(&REGIONS), self.choose_value(&REGIONS)]})
            }
        }
    }

    fn apply_random_edit(&mut self) {
        self.edit_count += 1;
        let revision = format!("s{}", self.edit_count);
        let policy_namespace = self.choose_value(&[NAMESPACE, NAMESPACE, ""]);
        let template = format!("t{}", self.random.u8(..6));
        let name = format!("p{}", self.random.u8(..2));
        let mut object = match self.random.u8(..10) {
            0..=2 => build_config_map(NAMESPACE, &template, &revision),
            3..=4 => build_deployment(NAMESPACE, &template, &format!("r.example/web:{revision}")),
            5..=6 => {
                let placement = json!({"clusterAffinity": self.generate_affinity()});
                let spec = json!({
                    "resourceSelectors": self.generate_selectors(),
                    "placement": placement,
                    "priority": self.random.u8(..2),
                });
                build_policy("PropagationPolicy", policy_namespace, &name, spec)
            }
            7..=8 => {
                let annotations = json!({self.choose_value(&["x", "y"]): revision});
                let overriders =
                    json!({"annotationsOverrider": [{"operator": "add", "value": annotations}]});
                let rule =
                    json!({"targetCluster": self.generate_affinity(), "overriders": overriders});
                build_policy(
                    "OverridePolicy",
                    policy_namespace,
                    &name,
                    json!({"resourceSelectors": self.generate_selectors(), "overrideRules": [rule]}),
                )
            }
            _ => {
                let cluster = self.choose_value(&REGIONS);
                let region = self.choose_value(&REGIONS);
                self.hub.patch_object(
                    "Cluster",
                    "",
                    cluster,
                    json!({"metadata": {"labels": {"region": region}}}),
                );
                return;
            }
        };
        if self.random.u8(..6) == 0 {
            let path = self
                .hub
                .build_object_path(object.kind(), object.namespace(), object.name());
            pennant::runtime::client::ignore_not_found(
                self.hub.send_request(ApiRequest::delete(path, None)),
            )
            .unwrap();
        } else {
            object["metadata"]["labels"] = json!({"tier": self.choose_value(&["a", "b"])});
            self.hub.apply_objects(object);
        }
        std::thread::sleep(Duration::from_millis(self.random.u64(..30)));
    }

    fn inject_fault(&mut self, fault: InjectedFault) {
        let index = self.random.usize(..REGIONS.len());
        let member = &self.members[index];
        let hub = &self.hub;
        let revision = format!("s{}", self.edit_count);
        // Unlike a random edit, an edit of the sentinel always targets the member.
        let edit_sentinel =
            || _ = hub.apply_objects(build_config_map(NAMESPACE, "sentinel", &revision));
        let wait_for_sentinel =
            || _ = wait_for_value(&member.server, NAMESPACE, "sentinel", &revision);
        match fault {
            InjectedFault::MemberDisconnected => member.tcp_proxy.close_connections(),
            InjectedFault::MemberNetworkStalled => member.tcp_proxy.stall_connections(),
            InjectedFault::MemberSuspended => member.server.suspend_api_server(),
            InjectedFault::MemberSlow => {
                trigger_http_fault(&member.http_proxy, FaultMode::DelayWrites, edit_sentinel)
            }
            InjectedFault::MemberThrottles => {
                trigger_http_fault(&member.http_proxy, FaultMode::ThrottleWrites, edit_sentinel)
            }
            InjectedFault::MemberRestartsAndWatchesExpire => {
                // The hub closes the watches of an unready member, so they could not expire.
                let kubeconfig = hub.write_kubeconfig_for_url(&self.http_proxy.format_url());
                let extend_threshold = |flag| {
                    if flag == FAILURE_THRESHOLD_FLAG {
                        "--cluster-failure-threshold=10m"
                    } else {
                        flag
                    }
                };
                hub.restart_controller_with_flags(
                    &build_hub_flags(&kubeconfig).map(extend_threshold),
                );
                edit_sentinel();
                wait_for_sentinel();
                let mut recorders = Some(&self.recorders[index]);
                expire_watches(&member.server, &member.http_proxy, || {
                    member.server.patch_object(
                        "ConfigMap",
                        NAMESPACE,
                        "sentinel",
                        json!({"data": {"value": "drifted"}}),
                    );
                    // The restart interrupts the recorders, so check them first.
                    if let Some(recorders) = recorders.take() {
                        assert_history_invariants(recorders);
                    }
                });
                self.recorders[index] = member.start_recorders();
                wait_for_sentinel();
                self.restart_controller();
            }
            InjectedFault::TokenRevoked => self.set_credential_validity(member, false),
            InjectedFault::HubDown => hub.kill_controller(),
            InjectedFault::HubRestarts => self.restart_controller(),
            InjectedFault::ApiServerRestarts => hub.restart_api_server(),
            InjectedFault::ApiServerRestartsAndWatchesExpire => {
                expire_watches(hub, &self.http_proxy, edit_sentinel);
                wait_for_sentinel();
            }
            InjectedFault::UndecodableObjects | InjectedFault::RenderExceedsBudget => {
                self.tenant_objects = match fault {
                    InjectedFault::UndecodableObjects => build_undecodable_objects(),
                    _ => build_expensive_objects(),
                };
                for object in &self.tenant_objects {
                    let resource = hub.wait_for_resource(object.kind());
                    let path = resource.build_collection_path(TENANT_NAMESPACE);
                    hub.send_request(ApiRequest::create(path, object)).unwrap();
                }
                wait_for_sync_state(
                    hub,
                    TENANT_NAMESPACE,
                    "fault-configmap",
                    member.server.name(),
                    "Failed",
                );
                edit_sentinel();
                wait_for_sentinel();
                assert_eq!(
                    member
                        .server
                        .get_object("ConfigMap", TENANT_NAMESPACE, "fault"),
                    None
                );
            }
            InjectedFault::MemberLinkSlow => {
                member.tcp_proxy.limit_bandwidth(250_000);
                let mut large_sentinel = build_config_map(NAMESPACE, "sentinel", &revision);
                large_sentinel["data"]["padding"] = "x".repeat(200_000).into();
                hub.apply_objects(large_sentinel);
                wait_for_sentinel();
            }
            InjectedFault::LoadBalancerClosesWatches => {
                for http_proxy in [&member.http_proxy, &self.http_proxy] {
                    trigger_http_fault(http_proxy, FaultMode::CloseWatches, || ());
                }
                edit_sentinel();
                wait_for_sentinel();
            }
            InjectedFault::HubRestartsDuringSafetyDelay => {
                edit_sentinel();
                wait_for_sentinel();
                // The override returns within the delay, so no member may see its absence.
                hub.delete_object("ClusterOverridePolicy", "", "sign");
                std::thread::sleep(Duration::from_millis(300));
                self.restart_controller();
                std::thread::sleep(Duration::from_secs(2));
                hub.apply_objects(build_signing_override());
            }
            InjectedFault::SecondHub => {
                let shared_member = &self.members[0].server;
                self.second_hub.get_or_insert_with(|| {
                    let second_hub = start_second_hub(shared_member);
                    (
                        second_hub,
                        shared_member
                            .get_object("ConfigMap", "second", "sentinel")
                            .unwrap(),
                    )
                });
            }
        }
        edit_sentinel();
    }

    fn set_credential_validity(&self, member: &ProxiedMember, is_valid: bool) {
        let suffix = if is_valid { "" } else { "-revoked" };
        if member.is_pull {
            let name = member.server.name();
            let cluster = self.hub.get_object("Cluster", "", name).unwrap();
            let id = cluster.get_annotation(REGISTRATION_ANNOTATION).unwrap();
            let annotations = json!({REGISTRATION_ANNOTATION: id.trim_end_matches("-revoked").to_owned() + suffix});
            self.hub.patch_object(
                "Cluster",
                "",
                name,
                json!({"metadata": {"annotations": annotations}}),
            );
            return;
        }
        let token = member.server.cluster.read_token().unwrap() + suffix;
        self.hub.patch_object(
            "Secret",
            CLUSTER_NAMESPACE,
            member.server.name(),
            json!({"stringData": {"token": token}}),
        );
    }

    fn clear_faults(&mut self) {
        self.http_proxy.set_fault_mode(FaultMode::PassThrough);
        for object in self.tenant_objects.drain(..).rev() {
            self.hub
                .delete_object(object.kind(), TENANT_NAMESPACE, object.name());
        }
        for member in &self.members {
            member.server.resume_api_server();
            member.http_proxy.set_fault_mode(FaultMode::PassThrough);
            member.tcp_proxy.resume_forwarding();
            self.set_credential_validity(member, true);
        }
        if self.hub.lock_controller().is_none() {
            self.restart_controller();
        }
    }

    fn get_sentinel_uids(&self) -> [String; 3] {
        let get_sentinel = |member: &ProxiedMember| {
            member
                .server
                .get_object("ConfigMap", NAMESPACE, "sentinel")
                .unwrap()
        };
        self.members
            .each_ref()
            .map(|member| get_sentinel(member).get_metadata_field("uid").to_owned())
    }

    /// Compares the member objects with an offline render of the hub's objects, and returns the
    /// number of objects compared. The bindings in the input preserve existing policy matches.
    fn compare_with_render(&self, orphan_policy: OrphanPolicy) -> Result<usize, String> {
        let configuration_kinds = [
            "PropagationPolicy",
            "ClusterPropagationPolicy",
            "OverridePolicy",
            "ClusterOverridePolicy",
            "Cluster",
        ];
        let mut objects: Vec<Value> = configuration_kinds
            .iter()
            .flat_map(|kind| self.hub.list_objects(kind, ""))
            .collect();
        objects.extend(
            KINDS
                .iter()
                .chain(&["ResourceBinding"])
                .flat_map(|kind| self.hub.list_objects(kind, NAMESPACE)),
        );
        let bindings: BTreeMap<_, _> = objects
            .iter()
            .filter(|object| object.kind() == "ResourceBinding")
            .map(|item| (item.name(), item))
            .collect();
        let file = create_temp_directory("hub").join("objects.json");
        std::fs::write(
            &file,
            json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
        )
        .unwrap();

        let mut compared_count = 0;
        for ProxiedMember { server: member, .. } in &self.members {
            let name = member.name();
            let render = run_pennant(&[
                "render",
                "-f",
                file.to_str().unwrap(),
                "--cluster",
                name,
                "-o",
                "json",
            ])
            .expect_success();
            let render: Value = serde_json::from_str(&render).unwrap();
            let mut member_objects: BTreeMap<_, _> = KINDS
                .iter()
                .flat_map(|kind| member.list_objects(kind, NAMESPACE))
                .map(|item| (item.to_key(), item))
                .collect();
            for expected in render["items"].as_array().unwrap() {
                let actual = member_objects
                    .remove(&expected.to_key())
                    .ok_or(format!("{} is missing from {name}", expected.to_key()))?;
                let get_annotations = |object: &Value| {
                    ["x", "y"].map(|key| object.get_annotation(key).map(str::to_owned))
                };
                if !contains_fields(&actual, expected)
                    || get_annotations(&actual) != get_annotations(expected)
                {
                    return Err(format!("{name} has {actual}\nexpected {expected}"));
                }
                compared_count += 1;
            }
            for key in member_objects.keys() {
                let binding = bindings.get(
                    format!("{}-{}", key.name(), key.kind())
                        .to_lowercase()
                        .as_str(),
                );
                let groups = binding
                    .and_then(|binding| binding["status"]["clusters"].as_array())
                    .into_iter()
                    .flatten();
                let state = groups
                    .filter(|group| group["names"].as_array().unwrap().contains(&name.into()))
                    .map(|group| &group["state"])
                    .next();
                let is_allowed = match state {
                    Some(state) => state == "Held" || state == "LeftBehind",
                    None => orphan_policy == OrphanPolicy::Allow,
                };
                if !is_allowed {
                    return Err(format!(
                        "{name} has the unexpected object {key} in state {state:?}"
                    ));
                }
            }
        }
        Ok(compared_count)
    }
}

/// Whether a member may have objects that no binding lists, as it does after an etcd restore.
#[derive(Clone, Copy, PartialEq)]
enum OrphanPolicy {
    Allow,
    Reject,
}

#[test]
fn members_converge_to_rendered_manifests_after_edits_and_faults() {
    let seed = read_env_integer("PENNANT_SEED", 1);
    // By default, each fault is injected once.
    let round_count = read_env_integer("PENNANT_STEPS", EDITS_PER_ROUND * FAULTS.len() as u64)
        .div_ceil(EDITS_PER_ROUND);
    let mut fixture = ConvergenceFixture::from_seed(seed);
    let sentinel_uids = fixture.get_sentinel_uids();
    let mut compared_count = 0;
    let faults = FAULTS
        .into_iter()
        .cycle()
        .skip((seed % FAULTS.len() as u64) as usize);
    for (round, fault) in (1..=round_count).zip(faults) {
        for step in 0..EDITS_PER_ROUND {
            fixture.apply_random_edit();
            match step {
                4 => fixture.inject_fault(fault),
                16 => fixture.clear_faults(),
                20 if fixture.random.bool() => fixture.restart_controller(),
                _ => {}
            }
        }
        if round % 4 == 0 || round == round_count {
            compared_count +=
                wait_until(&format!("seed {seed} converges in round {round}"), || {
                    fixture.compare_with_render(OrphanPolicy::Reject)
                });
        }
    }
    assert!(
        compared_count > 20,
        "only {compared_count} objects were compared"
    );

    let events = fixture.hub.list_objects("Event", NAMESPACE);
    assert!(
        events
            .iter()
            .all(|event| event["reason"] != "NewerOnMember"),
        "the hub suspended an object although its etcd was not restored"
    );

    let snapshot = fixture.hub.save_snapshot();
    for _ in 0..30 {
        fixture.apply_random_edit();
    }
    fixture
        .hub
        .apply_objects(build_config_map(NAMESPACE, "sentinel", "newer"));
    for member in &fixture.members {
        wait_for_value(&member.server, NAMESPACE, "sentinel", "newer");
    }
    fixture.hub.restore_snapshot(Some(&snapshot));
    for ProxiedMember { server: member, .. } in &fixture.members {
        wait_for_sync_state(
            &fixture.hub,
            NAMESPACE,
            "sentinel-configmap",
            member.name(),
            "Held",
        );
        let sentinel = member
            .get_object("ConfigMap", NAMESPACE, "sentinel")
            .unwrap();
        assert_eq!(
            sentinel["data"]["value"], "newer",
            "reverted without approval"
        );
    }
    wait_until("the members converge to the snapshot", || {
        fixture.approve_reverts();
        fixture.compare_with_render(OrphanPolicy::Allow)
    });
    fixture.hub.restore_snapshot(None);
    fixture
        .hub
        .wait_for_object("Namespace", "", CLUSTER_NAMESPACE, |_| true);
    fixture.install_base_objects();
    for _ in 0..30 {
        fixture.apply_random_edit();
    }
    wait_until("the members converge after the etcd reset", || {
        fixture.approve_reverts();
        fixture.compare_with_render(OrphanPolicy::Allow)
    });

    assert_history_invariants(fixture.recorders.as_flattened());
    if let Some((_, expected)) = &fixture.second_hub {
        let actual = fixture.members[0]
            .server
            .get_object("ConfigMap", "second", "sentinel");
        assert_eq!(
            actual.as_ref(),
            Some(expected),
            "the second hub's object was changed"
        );
    }
    assert_eq!(
        fixture.get_sentinel_uids(),
        sentinel_uids,
        "a sentinel object was recreated"
    );
}
