// The objects that the tests add to the tour.

/** Markup, a terminal escape and a bidirectional override. */
export const HOSTILE_TEXT = `</textarea></title>"'><img src=x onerror=window.injected=1>\u001b[31m\u202e`;
/** The part of it that is also a valid name of a Role. */
export const HOSTILE_NAME = `"'><img src=x onerror=window.injected=1>`;
/** Their length is a multiple of 3, so that each has one base64 encoding. */
export const SECRET_VALUES = {
  template: "hunter2-template-1",
  edited: "hunter2-template-2",
  override: "hunter2-override-1",
  valuesFrom: "hunter2-chartvalue",
  valueFrom: "hunter2-references",
};
export const LONG_NAME = "settlement-ledger-reconciliation-worker-for-cross-border-payout";
const POLICY_VERSION = "policy.karmada.io/v1alpha1";

/** @param {string} text */
export function encodeBase64(text) {
  return Buffer.from(text).toString("base64");
}

/**
 * @param {string} apiVersion
 * @param {string} kind
 * @param {string} path NAMESPACE/NAME, or NAME
 * @param {object} [fields]
 * @param {object} [metadata]
 */
export function buildObject(apiVersion, kind, path, fields = {}, metadata = {}) {
  const [name, namespace] = path.split("/").reverse();
  return { apiVersion, kind, metadata: { name, namespace, ...metadata }, ...fields };
}

/**
 * @param {string} path
 * @param {string[][]} types The apiVersion and kind of each selector.
 * @param {string} kind
 * @param {object} spec
 */
function buildPolicy(kind, path, types, spec) {
  const resourceSelectors = types.map(([apiVersion, kind]) => ({ apiVersion, kind }));
  const apiVersion = kind === "RolloutPolicy" ? "pennant.dev/v1alpha1" : POLICY_VERSION;
  return buildObject(apiVersion, kind, path, { spec: { resourceSelectors, ...spec } });
}

/**
 * @param {string} path
 * @param {object} [container]
 */
export function buildDeployment(path, container = {}) {
  const labels = { app: path.split("/")[1] };
  const containers = [{ name: "app", image: "registry.example/app:1", ...container }];
  const spec = { replicas: 1, selector: { matchLabels: labels }, template: { metadata: { labels }, spec: { containers } } };
  return buildObject("apps/v1", "Deployment", path, { spec });
}

export function buildHostileObjects() {
  const types = [["v1", "ConfigMap"], ["rbac.authorization.k8s.io/v1", "Role"]];
  const overriders = { plaintext: [{ path: "/data/added", operator: "add", value: HOSTILE_TEXT }] };
  return [
    buildObject("v1", "Namespace", "hostile"),
    buildObject("v1", "ConfigMap", "hostile/text", { data: { text: HOSTILE_TEXT } }, { annotations: { note: HOSTILE_TEXT } }),
    buildObject("rbac.authorization.k8s.io/v1", "Role", `hostile/${HOSTILE_NAME}`),
    buildPolicy("PropagationPolicy", "hostile/all", types, { placement: {} }),
    buildPolicy("OverridePolicy", "hostile/text", types.slice(0, 1), { overrideRules: [{ overriders }] }),
  ];
}

/** Names near their limits, and two Deployments with one selector. */
export function buildLongNameObjects() {
  const types = [["apps/v1", "Deployment"]];
  const deployment = buildDeployment(`long/${LONG_NAME}`, { image: `registry.example/worker@sha256:${"ab12".repeat(16)}` });
  const overriders = { annotationsOverrider: [{ operator: "add", value: { owner: "payments" } }] };
  const resourceSelectors = [{ apiVersion: "apps/v1", kind: "Deployment", name: LONG_NAME }];
  return [
    buildObject("v1", "Namespace", "long"),
    buildPolicy("RolloutPolicy", `long/${LONG_NAME}`, types, { resourceSelectors, waves: [{ name: LONG_NAME.slice(0, 53) }] }),
    buildPolicy("OverridePolicy", `long/${LONG_NAME}.${LONG_NAME}`, types, { overrideRules: [{ overriders }] }),
    buildPolicy("PropagationPolicy", "long/all", types, { placement: {} }),
    deployment,
    { ...deployment, metadata: { name: "twin", namespace: "long" } },
  ];
}

export function buildFailingOverride() {
  const resourceSelectors = [{ apiVersion: "apps/v1", kind: "Deployment", name: "twin" }];
  const overriders = { plaintext: [{ path: "/spec/absent/field", operator: "replace", value: 1 }] };
  return buildPolicy("OverridePolicy", "long/zz-failing", [], { resourceSelectors, overrideRules: [{ overriders }] });
}

/** The files of a chart that writes two values to a Secret, to an environment variable and to arguments. */
export const CHART_FILES = {
  "Chart.yaml": { apiVersion: "v2", name: "vault", version: "1.0.0" },
  "templates/secret.yaml": buildObject("v1", "Secret", "chart-output", { stringData: { password: "{{ .Values.password }}" } }),
  "templates/deployment.yaml": buildDeployment("vault/chart-output", {
    args: ["--password={{ .Values.password }}", "--verbose"],
    env: [{ name: "TOKEN", value: "{{ .Values.token | b64enc }}" }],
  }),
};

export function buildSecretObjects() {
  const application = ["pennant.dev/v1alpha1", "Application"];
  const stringData = { password: SECRET_VALUES.template };
  const annotations = { "kubectl.kubernetes.io/last-applied-configuration": JSON.stringify({ stringData }) };
  /** @param {object} patch */
  const buildRules = (patch) => ({ overrideRules: [{ overriders: { plaintext: [{ operator: "add", ...patch }] } }] });
  return [
    buildObject("v1", "Namespace", "vault"),
    buildObject("v1", "Secret", "vault/login", { stringData }, { annotations }),
    buildObject("v1", "Secret", "vault/values", {
      stringData: { "values.yaml": `password: ${SECRET_VALUES.valuesFrom}`, token: SECRET_VALUES.valueFrom },
    }),
    buildObject("v1", "ConfigMap", "vault/settings", { data: { mode: "plain" } }),
    buildObject(application[0], application[1], "vault/chart", {
      spec: { source: { bundle: { path: "chart" } }, valuesFrom: [{ secretRef: { name: "values" } }], values: { token: "" } },
    }),
    buildPolicy("PropagationPolicy", "vault/all", [["v1", "Secret"], ["v1", "ConfigMap"], application], { placement: {} }),
    buildPolicy("OverridePolicy", "vault/extra", [["v1", "Secret"]], buildRules({ path: "/data/extra", value: encodeBase64(SECRET_VALUES.override) })),
    buildPolicy("OverridePolicy", "vault/token", [application], buildRules({ path: "/spec/values/token", valueFrom: { secretKeyRef: { name: "values", key: "token" } } })),
    buildPolicy("RolloutPolicy", "vault/staged", [["v1", "Secret"], application], { grouping: "Policy", waves: [{ name: "all" }] }),
  ];
}

/** A service account that may edit the namespace `tour`, and only read `hostile`. */
export function buildTenantObjects() {
  const subjects = [{ kind: "ServiceAccount", name: "tenant", namespace: "tour" }];
  const bindings = [["tour", "edit"], ["hostile", "view"]].map(([namespace, name]) => {
    const roleRef = { apiGroup: "rbac.authorization.k8s.io", kind: "ClusterRole", name };
    return buildObject("rbac.authorization.k8s.io/v1", "RoleBinding", `${namespace}/tenant`, { roleRef, subjects });
  });
  return [buildObject("v1", "ServiceAccount", "tour/tenant"), ...bindings];
}
