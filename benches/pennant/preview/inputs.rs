//! Equivalent inputs, written as Pennant policies and as kustomize overlays.

use std::fs;
use std::path::Path;

const REGIONS: [&str; 5] = ["eu", "us", "ap", "sa", "af"];
const SELECTORS: &str = "[{apiVersion: apps/v1, kind: Deployment}, {apiVersion: v1, kind: Service}, \
    {apiVersion: v1, kind: ConfigMap}, {apiVersion: v1, kind: ServiceAccount}]";

fn write_file(directory: &Path, name: &str, text: String) {
    let file = directory.join(name);
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, text).unwrap();
}

/// Each application is a Deployment, a Service, a ConfigMap and a ServiceAccount.
fn format_object(index: usize) -> String {
    let name = format!("app-{}", index / 4);
    let format_header = |api_version: &str, kind: &str| {
        let labels = format!("  labels:\n    app: {name}\n  annotations:\n    team: shop\n");
        format!(
            "---\napiVersion: {api_version}\nkind: {kind}\nmetadata:\n  name: {name}\n  namespace: shop\n{labels}"
        )
    };
    let deployment = format!(
        "spec:
  replicas: 2
  selector:
    matchLabels:
      app: {name}
  template:
    metadata:
      labels:
        app: {name}
    spec:
      serviceAccountName: {name}
      containers:
      - name: app
        image: registry.example/shop/app:1.{index}
        args: [--port=8080, --verbose]
        env:
        - name: MODE
          value: production
        envFrom:
        - configMapRef:
            name: {name}
        ports:
        - containerPort: 8080
        readinessProbe:
          httpGet:
            path: /ready
            port: 8080
        resources:
          requests:
            cpu: 100m
            memory: 128Mi
"
    );
    match index % 4 {
        0 => format_header("apps/v1", "Deployment") + &deployment,
        1 => {
            format_header("v1", "Service")
                + &format!(
                    "spec:\n  selector:\n    app: {name}\n  ports:\n  - port: 80\n    targetPort: 8080\n"
                )
        }
        2 => {
            format_header("v1", "ConfigMap")
                + "data:\n  LOG_LEVEL: info\n  app.conf: |\n    workers 4\n    timeout 30\n"
        }
        _ => format_header("v1", "ServiceAccount"),
    }
}

fn write_base(directory: &Path, object_count: usize) {
    write_file(
        directory,
        "base/objects.yaml",
        (0..object_count).map(format_object).collect(),
    );
    write_file(
        directory,
        "base/kustomization.yaml",
        "resources: [objects.yaml]\n".into(),
    );
}

fn format_karmada_object(group: &str, kind: &str, metadata: &str, spec: &str) -> String {
    format!(
        "---\napiVersion: {group}.karmada.io/v1alpha1\nkind: {kind}\nmetadata: {{{metadata}}}\nspec: {{{spec}}}\n"
    )
}

fn format_all_clusters_policy() -> String {
    format_karmada_object(
        "policy",
        "ClusterPropagationPolicy",
        "name: all",
        &format!("resourceSelectors: {SELECTORS}, placement: {{}}"),
    )
}

/// Writes `fleet.yaml` and one overlay per cluster, and returns the cluster names. Every object is
/// labeled with its cluster, so no two rendered objects are equal.
pub fn write_fleet(directory: &Path, object_count: usize, cluster_count: usize) -> Vec<String> {
    write_base(directory, object_count);
    let label_spec = "overrideRules: [{variables: true, overriders: \
        {labelsOverrider: [{operator: add, value: {cluster: '${cluster.name}'}}]}}]";
    let deployment_spec = "resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}], overrideRules: [\
        {variables: true, overriders: {\
          imageOverrider: [{component: Registry, operator: replace, value: '${cluster.region}.registry.example'}], \
          envOverrider: [{operator: add, value: [{name: REGION, value: '${cluster.region}'}]}]}}, \
        {targetCluster: {labelSelector: {matchLabels: {tier: large}}}, overriders: {merge: {spec: {replicas: 6}}}}]";
    let mut fleet_yaml = format_all_clusters_policy();
    fleet_yaml += &format_karmada_object(
        "policy",
        "OverridePolicy",
        "name: everything, namespace: shop",
        label_spec,
    );
    fleet_yaml += &format_karmada_object(
        "policy",
        "OverridePolicy",
        "name: deployments, namespace: shop",
        deployment_spec,
    );
    let names: Vec<_> = (0..cluster_count)
        .map(|index| format!("cluster-{index}"))
        .collect();
    for (index, name) in names.iter().enumerate() {
        let region = REGIONS[index % REGIONS.len()];
        let is_large = index % 2 == 0;
        let metadata = format!(
            "name: {name}, labels: {{tier: {}}}",
            if is_large { "large" } else { "small" }
        );
        fleet_yaml += &format_karmada_object(
            "cluster",
            "Cluster",
            &metadata,
            &format!("region: {region}"),
        );
        let overlay = format!(
            "resources: [../base]
labels: [{{pairs: {{cluster: {name}}}}}]
images: [{{name: registry.example/shop/app, newName: {region}.registry.example/shop/app}}]
patches:
- target: {{kind: Deployment}}
  patch: |
    - {{op: add, path: /spec/template/spec/containers/0/env/-, value: {{name: REGION, value: {region}}}}}
{}",
            if is_large { "    - {op: replace, path: /spec/replicas, value: 6}\n" } else { "" }
        );
        write_file(directory, &format!("{name}/kustomization.yaml"), overlay);
    }
    write_file(directory, "fleet.yaml", fleet_yaml);
    names
}

/// Writes `overlay`, which uses each kustomize transformer, and `fleet.yaml`, which propagates all
/// objects to the cluster `one`.
pub fn write_kustomization(directory: &Path, object_count: usize) {
    write_base(directory, object_count);
    let overlay = "resources: [../base]
namespace: production
namePrefix: eu-
labels: [{pairs: {stage: production}, includeSelectors: true}]
commonAnnotations: {owner: platform}
images: [{name: registry.example/shop/app, newName: eu.registry.example/shop/app}]
replicas: [{name: app-0, count: 9}]
configMapGenerator: [{name: shared, literals: [REGION=eu]}]
patches:
- target: {kind: Deployment}
  patch: |
    kind: Deployment
    metadata: {name: any}
    spec: {template: {spec: {volumes: [{name: shared, configMap: {name: shared}}]}}}
- target: {kind: Service}
  patch: |
    - {op: add, path: /spec/type, value: ClusterIP}
";
    write_file(directory, "overlay/kustomization.yaml", overlay.into());
    write_file(
        directory,
        "fleet.yaml",
        format_all_clusters_policy()
            + &format_karmada_object("cluster", "Cluster", "name: one", ""),
    );
}
