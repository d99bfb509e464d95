// Drives every page and action of `pennant ui` in Chromium, against one local fleet with the tour.

import assert from "node:assert/strict";
import { once } from "node:events";
import { mkdirSync, readFileSync } from "node:fs";
import http from "node:http";
import { join } from "node:path";
import { after, afterEach, before, beforeEach, test } from "node:test";
import { pathToFileURL } from "node:url";

import { launchBrowser } from "./browser.js";
import * as fixtures from "./fixtures.js";
import { LocalFleet, TIMEOUT_MS, TcpProxy, listenOnLoopback, waitUntil } from "./fleet.js";

/** @import { Browser, BrowserContext, Locator, Page } from "playwright-core" */

const DESKTOP = { width: 1280, height: 800 };
const PHONE = { width: 375, height: 720 };
const STOREFRONT = "/objects/Deployment.apps/tour/storefront";
const CHECKOUT_ROLLOUT = "/rollouts/tour/checkout-deployment";
const DEPLOYMENTS_API = "/apis/apps/v1/namespaces/tour/deployments";
const CLUSTERS_API = "/apis/cluster.karmada.io/v1alpha1/clusters";
const PENNANT_API = "/apis/pennant.dev/v1alpha1/namespaces/tour";
const POLICY_API = "/apis/policy.karmada.io/v1alpha1/namespaces/tour";

const fleet = new LocalFleet();
/** @type {Browser} */
let browser;
/** @type {BrowserContext} */
let context;
/** @type {Page} */
let page;
let origin = "";
/** @type {WeakMap<BrowserContext, string>} The origin and the base path of each session. */
const baseUrls = new WeakMap();
let usedUrl = "";
let upOutput = "";
let logText = "";
/** @type {string[]} Script errors, CSP violations and requests to other hosts. */
let browserErrors = [];

/** @param {string} url The first line of `pennant ui`. */
async function signIn(url) {
  const session = await browser.newContext({ viewport: DESKTOP });
  session.setDefaultTimeout(TIMEOUT_MS);
  session.on("weberror", (error) => browserErrors.push(String(error.error())));
  session.on("console", (message) => {
    if (message.text().includes("Content Security Policy")) browserErrors.push(message.text());
  });
  session.on("request", (request) => {
    if (!/^(http:\/\/127\.0\.0\.1:|file:)/.test(request.url())) browserErrors.push(request.url());
  });
  const firstPage = await session.newPage();
  await firstPage.goto(url);
  baseUrls.set(session, firstPage.url().replace(/\/$/, ""));
  return firstPage;
}

/** @param {string} path A path below the base path of the current page's session. */
function resolveUrl(path) {
  return baseUrls.get(page.context()) + path;
}

/** @param {string} path */
function openPage(path) {
  return page.goto(resolveUrl(path));
}

/**
 * Waits until the text of `target` matches `pattern`, without a reload.
 * @param {string | Locator} target
 * @param {RegExp | string} pattern
 */
async function expectText(target, pattern) {
  const locator = typeof target === "string" ? page.locator(target) : target;
  await locator.filter({ hasText: pattern }).first().waitFor().catch(async () => {
    assert.fail(`${locator} lacks ${pattern}. The page has:\n${await locator.page().locator("body").innerText()}`);
  });
}

/**
 * Clicks the button `name` in `scope`, and confirms the dialog.
 * @param {string} name
 * @param {RegExp} question
 * @param {Page | Locator} [scope]
 */
async function confirmAction(name, question, scope = page) {
  await scope.getByRole("button", { name, exact: true }).first().click();
  await expectText("dialog[open]", question);
  await page.getByRole("button", { name: "Confirm" }).click();
  await page.locator("dialog").waitFor({ state: "hidden" });
}

/**
 * Checks that the page fits a phone and has no status without text, and saves its screenshots.
 * @param {string} name
 */
async function checkAppearance(name) {
  const directory = process.env.SCREENSHOTS;
  /** @param {string} variant */
  const saveScreenshot = (variant) => directory && page.screenshot({ path: join(directory, `${name}-${variant}.png`), fullPage: true });
  assert.deepEqual((await page.locator(".badge").allTextContents()).filter((text) => !text.trim()), []);
  await page.evaluate(() => scrollTo(0, 0));
  await saveScreenshot("light");
  await page.emulateMedia({ colorScheme: "dark" });
  await saveScreenshot("dark");
  await page.emulateMedia({ colorScheme: "light" });
  await page.setViewportSize(PHONE);
  await saveScreenshot("phone");
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), PHONE.width, `${name} overflows a phone`);
  const clippedElements = await page.locator(".card:not(.wave), .change pre").evaluateAll((elements) => (
    elements.filter((element) => element.scrollWidth > element.clientWidth + 2).map((element) => element.id || element.tagName)
  ));
  assert.deepEqual(clippedElements, [], `${name} clips content on a phone`);
  await page.setViewportSize(DESKTOP);
}

/**
 * Sends a request with exactly `headers`, which a browser would not allow.
 * @param {string} method
 * @param {string} url
 * @param {Record<string, string>} headers
 * @returns {Promise<http.IncomingMessage>}
 */
async function sendRawRequest(method, url, headers) {
  const [response] = await once(http.request(url, { method, headers, agent: false }).end(), "response");
  return response.destroy();
}

/** @param {string} image */
function setCheckoutImage(image) {
  const spec = { template: { spec: { containers: [{ name: "checkout", image }] } } };
  return fleet.sendRequest("hub", "PATCH", `${DEPLOYMENTS_API}/checkout`, { spec });
}

/** @param {string} member */
async function readCheckoutImage(member) {
  return (await fleet.sendRequest(member, "GET", `${DEPLOYMENTS_API}/checkout`)).spec.template.spec.containers[0].image;
}

/** @param {(yaml: string) => string} edit */
async function editPolicy(edit) {
  const editor = page.getByLabel("Edit");
  await editor.fill(edit(await editor.inputValue()));
}

/**
 * Returns the arguments of `command`, which must be a line of the manual.
 * @param {string} command
 */
function parseExample(command) {
  const lines = readFileSync(join(process.env.REPOSITORY ?? "", "docs/ui.md"), "utf8").split("\n");
  assert.ok(lines.includes(command), `docs/ui.md lacks ${command}`);
  return command.split(" ").slice(1);
}

before(async () => {
  [browser, upOutput] = await Promise.all([
    launchBrowser(),
    fleet.runPennant(...parseExample("pennant up --example tour"), "--members", "2", "--pull-members", "1"),
  ]);
  mkdirSync(join(fleet.directory, "chart/templates"), { recursive: true });
  for (const [name, content] of Object.entries(fixtures.CHART_FILES)) fleet.writeFile(`chart/${name}`, content);
  await fleet.applyObjects(...fixtures.buildHostileObjects(), ...fixtures.buildSecretObjects(), ...fixtures.buildTenantObjects());
  await fleet.startMockKubelet("member1", () => logText);
  ({ url: usedUrl, origin } = await fleet.startUi(...parseExample("pennant ui")));
  page = await signIn(usedUrl);
  context = page.context();
});

beforeEach(() => {
  browserErrors = [];
});

afterEach(() => assert.deepEqual(browserErrors, []));

after(async () => {
  await browser?.close();
  await fleet.stop();
});

test("up suggests ui, whose token signs in one browser", async () => {
  assert.match(upOutput, / ui\n$/);
  assert.match(usedUrl, /^http:\/\/127\.0\.0\.1:\d+\/\?token=[0-9a-f]{64}$/);
  assert.match(page.url(), /^http:\/\/127\.0\.0\.1:\d+\/[0-9a-f]{24}\/$/);
  assert.equal(await page.evaluate(() => document.cookie), "");
  const other = await browser.newPage();
  for (const url of [usedUrl, `${origin}/workloads`, resolveUrl("/workloads"), `${origin}/?token=${"0".repeat(64)}`]) {
    assert.equal((await other.goto(url))?.status(), 401, url);
    assert.match(await other.innerText("body"), /^\s*Not signed in/);
  }
  await other.close();
});

test("a signed-in browser opens a URL without the base path, or with an earlier one", async () => {
  for (const [url, expected] of [
    [usedUrl, "/"],
    [`${origin}/workloads?q=store`, "/workloads?q=store"],
    [`${origin}/${"0".repeat(24)}/policies#main`, "/policies#main"],
  ]) {
    await page.goto(url, { waitUntil: "commit" });
    await page.waitForURL(resolveUrl(expected));
  }
});

test("a server on another port gets neither the cookie nor the base path", async () => {
  /** @type {string[]} */
  const requests = [];
  const server = http.createServer((request, response) => {
    requests.push(JSON.stringify(request.headers));
    response.setHeader("content-type", "text/html").end("<p>Another server</p>");
  });
  const otherOrigin = `http://127.0.0.1:${await listenOnLoopback(server)}`;
  const [{ value, path }] = await context.cookies();
  await openPage("/");
  await page.evaluate((url) => location.assign(url), otherOrigin);
  await expectText("body", "Another server");
  const visibleText = requests.join() + (await page.evaluate(() => JSON.stringify([document.referrer, { ...localStorage }])));
  assert.ok(requests.length > 0 && !visibleText.includes(value) && !visibleText.includes(path.replaceAll("/", "")), visibleText);
});

test("another Host or Origin is rejected, even with the session", async () => {
  const [{ name, value }] = await context.cookies();
  const cookie = `${name}=${value}`;
  const { port } = new URL(origin);
  assert.match(String((await sendRawRequest("GET", resolveUrl("/"), { cookie })).statusCode), /^20[02]$/);
  assert.equal((await sendRawRequest("GET", origin, { cookie })).statusCode, 401);
  assert.equal((await sendRawRequest("GET", resolveUrl("/"), { cookie, host: `rebound.test:${port}` })).statusCode, 403);
  assert.equal((await sendRawRequest("GET", resolveUrl("/"), { accept: "text/event-stream" })).statusCode, 401);
  assert.equal((await sendRawRequest("POST", resolveUrl(CHECKOUT_ROLLOUT), { cookie })).statusCode, 403);

  // Another port is the same site, so the browser sends the cookie.
  const form = `<form method="post" action="${resolveUrl(CHECKOUT_ROLLOUT)}"><button name="action" value="pause">Send</button></form>`;
  const server = http.createServer((_, response) => response.setHeader("content-type", "text/html").end(form));
  await page.goto(`http://127.0.0.1:${await listenOnLoopback(server)}`);
  await page.getByRole("button").click();
  await expectText("body", "The Origin of the request is not this server");
  assert.ok(!(await fleet.sendRequest("hub", "GET", `${PENNANT_API}/rollouts/checkout-deployment`)).spec.paused);
});

test("the content security policy blocks inline code and other origins", async () => {
  await openPage("/");
  const violations = await page.evaluate(() => {
    /** @type {string[]} */
    const directives = [];
    const otherOrigin = `http://localhost:${location.port}`;
    return new Promise((resolve) => {
      document.addEventListener("securitypolicyviolation", (event) => {
        if (directives.push(event.effectiveDirective) === 4) resolve(directives.sort());
      });
      for (const tag of ["script", "style"]) {
        document.body.append(Object.assign(document.createElement(tag), { textContent: "window.injected = 1" }));
      }
      new Image().src = `${otherOrigin}/static/icon.svg`;
      fetch(otherOrigin).catch(() => {});
    });
  });
  assert.deepEqual(violations, ["connect-src", "img-src", "script-src-elem", "style-src-elem"]);
  assert.equal(await page.evaluate(() => "injected" in window), false);
  await page.goto("about:blank");
  browserErrors = [];
});

test("Fleet shows problems first, and members by region", async () => {
  await openPage("/");
  await expectText("#problems li", /member2.*recommender.* is unhealthy.*Next step: pennant describe deployment\/recommender -n tour/s);
  await expectText('.region[data-key="eu"]', /member1\s+Ready.*Push.*v1\..*CPU\s+64 cores, \d+% requested.*256 GiB/s);
  await expectText('.region[data-key="us"]', /member2\s+Ready.*Pull/s);
  await checkAppearance("fleet");
  await page.locator("#problems").getByRole("link", { name: "member2" }).first().click();
  await expectText("#matrix tbody", "recommender");
  assert.equal(await page.locator("#matrix tbody").getByText("storefront").count(), 0);
});

test("the pages work by keyboard, and remember the theme", async () => {
  await openPage("/");
  const readBackground = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const lightBackground = await readBackground();
  for (let count = 0; count < 4; count++) await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  await page.waitForURL(resolveUrl("/workloads"));
  await page.getByRole("searchbox").waitFor();
  await page.keyboard.press("/");
  await page.keyboard.type("invoi");
  await page.waitForURL(/q=invoi/);
  await page.locator("#theme").press("Enter");
  await page.reload();
  assert.notEqual(await readBackground(), lightBackground);
  await page.evaluate(() => localStorage.clear());
});

test("Workloads shows health, versions and skew, and filters by URL", async () => {
  await openPage("/workloads?namespace=tour");
  /** @param {string} name */
  const getRow = (name) => page.locator(`#matrix tr[data-key$="/${name}"]`);
  /** @param {string[]} expected */
  const expectRows = (...expected) => waitUntil(`the rows are ${expected}`, async () => String(await page.locator("#matrix tbody .name").allTextContents()) === String(expected));
  await expectText(getRow("storefront"), /2 of 2 healthy\s+Healthy\s*4\.2\.0\s*Healthy\s*4\.2\.0/);
  await expectText(getRow("search"), /Healthy\s*3\.2\.0/);
  await expectText(getRow("recommender"), /skew.*Healthy\s*0\.7\.1.*Unhealthy\s*0\.8\.0-rc1/s);
  await expectText(getRow("invoices"), /2\.0\.0.*Not scheduled/s);
  await checkAppearance("workloads");

  await page.getByLabel("Only with skew").check();
  await expectRows("checkout", "recommender");
  await page.getByRole("searchbox").fill("RECOMM");
  await expectRows("recommender");
  await page.reload();
  await expectRows("recommender");
  await page.getByRole("searchbox").fill("absent");
  await expectText("#matrix", "Nothing matches");

  await openPage("/workloads?namespace=tour");
  await page.getByLabel("Region", { exact: true }).selectOption("us");
  await expectRows("checkout", "recommender", "search", "storefront");
  await page.getByRole("link", { name: /^Problems/ }).click();
  await expectRows("recommender");
  await page.goBack();
  await expectRows("checkout", "recommender", "search", "storefront");
  await page.getByLabel("Kind", { exact: true }).selectOption("Service");
  await expectRows("storefront");
});

test("a change appears within 1 s, and keeps scroll, focus and input", async () => {
  await page.setViewportSize({ width: 1280, height: 400 });
  await openPage("/policies/OverridePolicy/tour/regional");
  await editPolicy((yaml) => `${yaml}# draft`);
  await expectText("#preview", "No changes on any cluster");
  const readState = () => page.getByLabel("Edit").evaluate((/** @type {HTMLTextAreaElement} */ editor) => (
    [window.scrollY, editor.scrollTop, editor.selectionStart, editor.value, document.activeElement === editor]
  ));
  await page.getByLabel("Edit").evaluate((editor) => {
    window.scrollTo(0, 300);
    editor.scrollTop = 80;
  });
  const state = await readState();
  assert.deepEqual(state.slice(0, 2), [300, 80]);
  const policyPath = `${POLICY_API}/overridepolicies/regional`;
  const { spec } = await fleet.sendRequest("hub", "GET", policyPath);
  const durations = [];
  for (const replicas of [7, 8, 9, 10, 1]) {
    spec.overrideRules[2].overriders.plaintext[0].value = replicas;
    await fleet.sendRequest("hub", "PATCH", policyPath, { spec });
    const startedAt = performance.now();
    await page.waitForFunction((text) => document.getElementById("rule-2")?.textContent.includes(text), `value: ${replicas}\n`);
    durations.push(Math.round(performance.now() - startedAt));
  }
  assert.deepEqual(await readState(), state);
  await page.setViewportSize(DESKTOP);
  assert.ok(durations.toSorted((a, b) => a - b)[2] < 1000, `the median of ${durations} ms exceeds 1 s`);
});

test("Object explains placement, and links each changed field to its rule", async () => {
  await openPage("/objects/Deployment.apps/tour/invoices");
  await expectText('#placement [data-key="member2"]', /Out.*region/s);

  await openPage(STOREFRONT);
  await expectText("#heading", "Claimed by PropagationPolicy everywhere");
  await expectText(".comparison tr", /replicas: 2.*regional, rule 1\s+replicas: 3/s);
  await expectText(".comparison .added", /regional, rule 0.*image: eu\.registry\.example/s);
  await expectText("#pods", /storefront-.*Running/s);
  await expectText("#events", "ScalingReplicaSet");
  await page.locator("#manifest-scroll").evaluate((element) => (element.scrollTop = 40));
  await fleet.sendRequest("member1", "PATCH", `${DEPLOYMENTS_API}/storefront?fieldManager=intruder`, { spec: { replicas: 2 } });
  await expectText("#drift", /Corrected on member1.*intruder/s);
  assert.equal(await page.locator("#manifest-scroll").evaluate((element) => element.scrollTop), 40);

  logText = "listening on :8080\n";
  await page.getByRole("link", { name: "Logs" }).first().click();
  await expectText("#logs", "listening on :8080");
  logText += "GET /cart 200\n";
  await expectText("#logs", "GET /cart 200");
  await checkAppearance("object");

  await page.locator("#placement").getByRole("link", { name: "member2" }).click();
  await expectText("#pods", /Pods on member2.*storefront-/s);
  await expectText("#fields", /Not applied: regional, rule 1/);
  await page.getByRole("link", { name: "Logs" }).first().click();
  await expectText("#logs", "no containers run on member2");
  await page.locator(".comparison").getByRole("link", { name: "regional, rule 0" }).click();
  await expectText(".rule:target", /Rule 0.*imageOverrider/s);

  await openPage("/objects/Application.pennant.dev/tour/search");
  await expectText(".comparison", "value: de");
  await expectText("#fields", /spec\.values\.language.*search-language, rule 0\s*"de"/s);
  await checkAppearance("application");
  await page.getByLabel("Rendered object").selectOption("Secret tour/search");
  await expectText(".comparison", /API_KEY: .?\*\*\*/);
});

test("Rollout approves, pauses, resumes, undoes and retries, each after a confirmation", async () => {
  /** @param {string} name */
  const getWave = (name) => page.locator(`.wave[data-key="${name}"]`);
  await openPage("/rollouts");
  await checkAppearance("rollouts");
  await page.getByRole("link", { name: "checkout" }).click();
  await expectText(getWave("americas"), "Awaiting approval");

  await page.getByRole("button", { name: "Approve" }).press("Enter");
  await expectText("dialog[open]", "Approve wave americas of revision 1");
  await page.keyboard.press("Enter");
  await page.locator("dialog").waitFor({ state: "hidden" });
  assert.equal((await fleet.sendRequest("hub", "GET", `${PENNANT_API}/rollouts/checkout-deployment`)).spec.approved, undefined);
  await confirmAction("Approve", /Approve wave americas/);
  await expectText("#toast", "wave americas of revision 1 approved");
  await expectText(getWave("americas"), /Soaked [1-9]\d? s of 1 min/);
  await checkAppearance("rollout-soaking");
  const { spec } = await fleet.sendRequest("hub", "GET", `${PENNANT_API}/rolloutpolicies/staged`);
  delete spec.waves[1].soak;
  await fleet.sendRequest("hub", "PATCH", `${PENNANT_API}/rolloutpolicies/staged`, { spec });
  await expectText("#phase", "Complete");

  await setCheckoutImage("registry.example/tour/checkout:2.0.0");
  await expectText(getWave("americas"), /Awaiting approval.*Revision 1/s);
  await expectText("#revision-diff .added", "checkout:2.0.0");
  await expectText("#revision-diff .removed", "checkout:1.9.3");
  await checkAppearance("rollout");
  await openPage("/workloads?q=checkout");
  await expectText("#matrix tbody", /skew.*2\.0\.0.*1\.9\.3/s);
  await page.getByRole("link", { name: "rollout", exact: true }).click();

  await confirmAction("Pause", /Every cluster keeps its current revision/);
  await expectText("#phase", "Paused");
  await confirmAction("Resume", /Resume revision 2/);
  await expectText("#phase", "Progressing");
  await confirmAction("Undo", /back to revision 1/);
  await expectText("#phase", "Rolled back");
  await waitUntil("member1 is rolled back", async () => (await readCheckoutImage("member1")).endsWith("1.9.3"));
  await confirmAction("Retry", /Restart the waves of revision 2/);
  await expectText(getWave("americas"), "Awaiting approval");

  // A confirmation of revision 2 must not approve revision 3.
  await page.getByRole("button", { name: "Approve" }).click();
  await setCheckoutImage("registry.example/tour/checkout:3.0.0");
  await expectText("#heading", "Revision 3");
  await page.getByRole("button", { name: "Confirm" }).click();
  await expectText("#confirm-error", "the newest revision is now 3");
  await page.keyboard.press("Escape");
  assert.match(await readCheckoutImage("member2"), /1\.9\.3$/);

  await page.getByLabel("Base revision").selectOption("2");
  await expectText("#revision-diff .removed", "checkout:2.0.0");
  await page.getByRole("link", { name: "Revision 1" }).click();
  await expectText("#revision-diff", /Changes in revision 1.*2 to create/s);
  await confirmAction("Roll back", /back to revision 1/);
  await expectText("#phase", "Rolled back");
});

test("Policy shows matches and findings, and previews an edit without a write", async () => {
  await openPage("/policies?namespace=tour");
  await expectText("#policies tr", /regional.*1 finding/s);
  await checkAppearance("policies");
  await page.getByRole("link", { name: "regional" }).click();
  await expectText("#matches", /storefront.*member1, member2/s);
  await expectText("#findings", /unused-rule.*overrideRules\[2\]/s);
  const policyPath = `${POLICY_API}/overridepolicies/regional`;
  const stored = await fleet.sendRequest("hub", "GET", policyPath);

  await editPolicy((yaml) => yaml.replace("value: 3", "value: 9"));
  await expectText("#preview", /1 to update, on 1 of 2 clusters.*storefront.*on member1.*- +replicas: 3.*\+ +replicas: 9/s);
  await checkAppearance("policy");
  await editPolicy((yaml) => yaml.replace("/spec/replicas", "/spec/absent/replicas"));
  await expectText("#preview .notice.bad", "/spec/absent");
  await editPolicy(() => "spec: [");
  await expectText("#preview .notice.bad", "policy.yaml:");
  await page.getByRole("button", { name: "Reset" }).click();
  await expectText("#preview", "No changes on any cluster");
  await editPolicy((yaml) => yaml.replace("name: regional", "name: other"));
  await page.getByRole("button", { name: "Preview" }).click();
  await expectText("#preview .notice.bad", "must contain only OverridePolicy tour/regional");
  const current = await fleet.sendRequest("hub", "GET", policyPath);
  assert.deepEqual([current.spec, current.metadata.generation], [stored.spec, stored.metadata.generation]);

  await openPage("/policies/PropagationPolicy/tour/eu-only");
  await editPolicy((yaml) => yaml.replace("region: eu", "region: us"));
  await expectText("#preview", /create Deployment tour\/invoices\s+on member2.*delete Deployment tour\/invoices\s+on member1/s);
  await openPage("/policies/RolloutPolicy/tour/staged");
  await expectText("#matches", "checkout-deployment");

  await fleet.applyObjects({ apiVersion: stored.apiVersion, kind: stored.kind, metadata: { name: "draft", namespace: "default" }, spec: stored.spec });
  await openPage("/policies/OverridePolicy/default/draft");
  await editPolicy((yaml) => `${yaml}# unsaved\n`);
  await fleet.sendRequest("hub", "DELETE", `${POLICY_API.replace("tour", "default")}/overridepolicies/draft`);
  await expectText('[data-state="notFound"]', "does not exist");
  assert.match(await page.getByLabel("Edit").inputValue(), /# unsaved/);
});

test("users' text stays text", async () => {
  const { HOSTILE_NAME, HOSTILE_TEXT } = fixtures;
  /** @param {string} selector */
  const expectInertText = async (selector) => {
    await expectText(selector, HOSTILE_NAME);
    assert.equal(await page.locator('img[src="x"]').count(), 0);
    // The editor is not part of this text. It has the policy unchanged.
    const text = await page.innerText("body");
    assert.ok(!text.includes("\u001b") && !text.includes("\u202e"), `${page.url()} has an invisible character`);
  };
  await openPage("/workloads?namespace=hostile&kind=all");
  await expectInertText("#matrix");
  await page.getByRole("link", { name: HOSTILE_NAME }).click();
  await expectInertText("h1");
  await openPage("/objects/ConfigMap/hostile/text");
  await expectInertText(".comparison .added");
  await expectInertText("#fields");
  await page.locator("#pods").waitFor({ state: "detached" });
  await openPage("/policies/OverridePolicy/hostile/text");
  await expectInertText("#rules");
  await editPolicy((yaml) => yaml.replace("/data/added", "/data/moved"));
  await expectInertText("#preview");
  await openPage(`/workloads?${new URLSearchParams({ q: HOSTILE_NAME, namespace: HOSTILE_NAME })}`);
  assert.equal(await page.getByRole("searchbox").inputValue(), HOSTILE_NAME);

  await openPage("/");
  await fleet.sendRequest("hub", "PATCH", `${CLUSTERS_API}/member1`, { spec: { provider: HOSTILE_TEXT } });
  await expectInertText("#members");
  await fleet.sendRequest("hub", "PATCH", `${CLUSTERS_API}/member1`, { spec: { provider: null } });

  logText = HOSTILE_TEXT;
  const involvedObject = { kind: "Deployment", namespace: "tour", name: "storefront" };
  const event = fixtures.buildObject("v1", "Event", "tour/hostile", { involvedObject, type: "Warning", reason: "<b>", message: HOSTILE_TEXT });
  await fleet.sendRequest("member1", "POST", "/api/v1/namespaces/tour/events", event);
  await openPage(STOREFRONT);
  await page.getByRole("link", { name: "Logs" }).first().click();
  await expectInertText("#logs");
  await expectInertText("#events");
  await expectText("#logs", String.raw`\u{1b}[31m`);
});

test("long names fit, and a failed update is shown as such", async () => {
  const { LONG_NAME } = fixtures;
  await fleet.applyObjects(...fixtures.buildLongNameObjects());
  await openPage("/rollouts?namespace=long");
  await expectText("#rollouts", /: done.*Revision 1/s);
  await checkAppearance("long-rollouts");
  await page.getByRole("link", { name: LONG_NAME }).click();
  await expectText("#revision-diff .added", "sha256");
  await checkAppearance("long-rollout");

  // Both Deployments have the same selector.
  await openPage("/objects/Deployment.apps/long/twin");
  await expectText("#pods", /twin-.*Running/s);
  await openPage(`/objects/Deployment.apps/long/${LONG_NAME}`);
  await expectText("#pods", "Running");
  assert.equal(await page.locator("#pods tbody tr").count(), 1);
  const sourceHeight = await page.locator(".comparison .source").first().evaluate((source) => source.clientHeight);
  assert.ok(sourceHeight < 24, `the link to the rule is ${sourceHeight} px high`);
  await checkAppearance("long-object");
  await openPage("/objects/Deployment.apps/long/twin?cluster=absent");
  await expectText("#manifest", "No such cluster");

  await fleet.sendRequest("hub", "POST", "/apis/policy.karmada.io/v1alpha1/namespaces/long/overridepolicies", fixtures.buildFailingOverride());
  await openPage("/workloads?namespace=long&q=twin");
  await expectText("#matrix tbody", /Problem\s+0 of 2 healthy.*Failed/s);
  await openPage("/policies?namespace=long");
  await expectText("#policies tbody tr:first-child", /zz-failing.*1 finding/s);
  await checkAppearance("long-policies");
});

test("no Secret value is sent to the browser", async () => {
  const { SECRET_VALUES, encodeBase64 } = fixtures;
  /** @param {string} text */
  const assertNoSecret = (text) => {
    for (const value of ["hunter2", encodeBase64("hunter2-t"), ...Object.values(SECRET_VALUES).map(encodeBase64)]) {
      assert.ok(!text.includes(value), `found ${value} in: ${text.slice(Math.max(0, text.indexOf(value) - 400)).slice(0, 600)}`);
    }
  };
  await openPage("/rollouts?namespace=vault");
  await page.getByRole("link", { name: "staged" }).click();
  await expectText("#phase", "Complete");
  // The values do reach the member, so their absence below is not an accident.
  const output = JSON.stringify(await fleet.sendRequest("member1", "GET", "/apis/apps/v1/namespaces/vault/deployments/chart-output"));
  assert.ok(output.includes(SECRET_VALUES.valuesFrom) && output.includes(encodeBase64(SECRET_VALUES.valueFrom)));
  await fleet.sendRequest("hub", "PATCH", "/api/v1/namespaces/vault/secrets/login", { stringData: { password: SECRET_VALUES.edited } });
  await expectText("#revision-diff", "*** (after)");

  const chartPath = "/objects/Application.pennant.dev/vault/chart";
  const paths = new Set(["/?namespace=vault", "/workloads?namespace=vault&kind=all", `${chartPath}?manifest=Secret+vault/chart-output`]);
  for (const path of paths) {
    const html = await waitUntil(`${path} is loaded`, async () => {
      const text = await (await context.request.get(resolveUrl(path))).text();
      return text.includes('data-state="loading"') ? "" : text;
    });
    assertNoSecret(html);
    for (const [, href] of html.matchAll(/<a [^>]*href="([^"]+)/g)) {
      const url = new URL(href.replaceAll("&#x2f;", "/").replaceAll("&amp;", "&"), origin);
      url.searchParams.sort();
      if (url.searchParams.get("namespace") === "vault" && !/member2|health=|pod=/.test(url.search)) paths.add((url.origin + url.pathname + url.search).replace(resolveUrl(""), ""));
    }
  }
  for (const expected of [chartPath, "/objects/Secret/vault/login", "/policies/OverridePolicy/vault/extra", "to=1"]) {
    assert.ok([...paths].some((path) => path.includes(expected)), `${expected} was not visited`);
  }

  /** @type {[string, (yaml: string) => string, RegExp][]} */
  const edits = [
    ["extra", (yaml) => yaml.replace("/data/extra", "/data/moved"), /moved: .?\*\*\*/],
    ["extra", (yaml) => yaml.replace("kind: Secret", "kind: ConfigMap"), /ConfigMap vault\/settings.*extra: REDACTED0001/s],
    ["token", (yaml) => yaml.replace("/values/token", "/values/password"), /Deployment vault\/chart-output.*\*\*\*/s],
    ["token", (yaml) => `${yaml.split("spec:")[0]}spec:\n  resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}]\n  overrideRules:\n  - overriders:\n      plaintext:\n      - {operator: add, path: /spec/template/spec/containers/0/args/0, value: --first}\n      - {operator: add, path: /metadata/annotations, value: {}}\n`, /chart-output/],
  ];
  for (const [name, edit, expected] of edits) {
    await openPage(`/policies/OverridePolicy/vault/${name}`);
    await editPolicy(edit);
    await expectText("#preview", expected);
    assertNoSecret(await page.content());
  }
});

test("diff -o html writes the same view as one file", async () => {
  const configMap = fixtures.buildObject("v1", "ConfigMap", "hostile/text", { data: { text: "plain", moved: fixtures.HOSTILE_TEXT } });
  const secret = fixtures.buildObject("v1", "Secret", "vault/login", { stringData: { password: "hunter2-proposed" } });
  const input = fleet.writeFile("change.json", { apiVersion: "v1", kind: "List", items: [configMap, secret] });
  const { code, stdout } = await fleet.runPennant("diff", "-f", input, "-o", "html").catch((error) => error);
  assert.equal(code, 1);
  assert.ok(!stdout.includes(fixtures.encodeBase64("hunter2-p")));
  await page.goto(pathToFileURL(fleet.writeFile("diff.html", stdout)).href);
  await expectText(".change", /update ConfigMap hostile\/text\s+on member1, member2/);
  await expectText(".added", fixtures.HOSTILE_NAME);
  await expectText(".added", "*** (after)");
  assert.equal(await page.locator("script, link, img").count(), 0);
  assert.equal(await page.locator(".card").evaluate((card) => getComputedStyle(card).borderRadius), "12px");
  await checkAppearance("diff");
});

test("a tenant sees only its namespaces", async (t) => {
  const tokenRequest = { apiVersion: "authentication.k8s.io/v1", kind: "TokenRequest", spec: {} };
  const { status } = await fleet.sendRequest("hub", "POST", "/api/v1/namespaces/tour/serviceaccounts/tenant/token", tokenRequest);
  const kubeconfig = fleet.readKubeconfig("hub");
  kubeconfig.users[0].user.token = status.token;
  kubeconfig.contexts[0].context.namespace = "tour";
  const ui = await fleet.startUi("ui", "--kubeconfig", fleet.writeFile("tenant.json", kubeconfig));
  const adminPage = page;
  page = await signIn(ui.url);
  t.after(async () => {
    await page.context().close();
    page = adminPage;
    ui.child.kill();
  });
  await expectText("#members", /member1.*member2/s);
  await expectText("footer", "limited to namespace tour");
  for (const [path, expected] of [["/workloads?kind=all&namespace=", "4.2.0"], ["/policies", "regional"], ["/rollouts", "checkout"], ["/databases", "orders"]]) {
    await openPage(path);
    await expectText("main", expected);
    assert.doesNotMatch(await page.content(), /vault|hostile/);
  }
  await openPage(STOREFRONT);
  await expectText(".comparison", "regional, rule 0");
  await expectText("#pods", "storefront-");
  await openPage(CHECKOUT_ROLLOUT);
  await expectText('#revision-diff [data-state="forbidden"]', "cannot load revision");

  for (const path of ["/?namespace=vault", "/policies?namespace=vault", "/objects/Secret/vault/login", "/policies/OverridePolicy/vault/extra"]) {
    await openPage(path);
    await expectText('#error [data-state="forbidden"]', /system:serviceaccount:tour:tenant.*cannot list/);
  }
  await checkAppearance("forbidden");
  assert.equal((await page.request.post(resolveUrl("/rollouts/vault/staged"), { form: { action: "pause" }, headers: { origin: ui.origin } })).status(), 403);

  await openPage("/workloads");
  await page.getByLabel("Namespace", { exact: true }).fill("hostile");
  await page.keyboard.press("Enter");
  await page.waitForURL(resolveUrl("/workloads?namespace=hostile"));
  await page.getByRole("link", { name: "Policies" }).click();
  await expectText("#policies", "OverridePolicy · hostile");
});

test("empty, missing, loading and disconnected states say what is wrong", async (t) => {
  for (const [path, expected] of [["workloads", "No workloads in namespace default"], ["rollouts", "No rollouts"], ["databases", "No databases"], ["policies", "No policies"]]) {
    await openPage(`/${path}?namespace=default`);
    await expectText(".state", expected);
  }
  await checkAppearance("empty");
  await openPage("/absent");
  await expectText("#error", "No such page");
  await openPage("/objects/Deployment.apps/default/later");
  await expectText('[data-state="notFound"]', "Deployment default/later does not exist");
  await fleet.applyObjects(fixtures.buildDeployment("default/later"));
  await expectText("#heading", /later.*Not propagated/s);

  const kubeconfig = fleet.readKubeconfig("hub");
  const proxy = new TcpProxy();
  const { cluster } = kubeconfig.clusters[0];
  cluster.server = `https://127.0.0.1:${await proxy.start(Number(new URL(cluster.server).port))}`;
  const ui = await fleet.startUi("ui", "--kubeconfig", fleet.writeFile("proxied.json", kubeconfig));
  const adminPage = page;
  page = await signIn(ui.url);
  t.after(async () => {
    await page.context().close();
    page = adminPage;
  });
  await expectText("#members", "member2");
  proxy.setConnected(false);
  await expectText("#stale", /Stale data: the watch of \w+ on the hub at 127\.0\.0\.1:\d+ failed/);
  await expectText("#members", "member2");
  await checkAppearance("stale");
  await openPage("/objects/ConfigMap/hostile/text");
  await expectText('#placement [data-state="disconnected"]', "Disconnected");
  proxy.setConnected(true);
  await expectText(".comparison", "added");
  await page.locator("#stale").waitFor({ state: "detached" });

  proxy.setPaused(true);
  await openPage("/objects/Service/tour/storefront");
  await expectText('[data-state="loading"]', "reading from the hub");
  proxy.setPaused(false);
  await expectText(".comparison", "targetPort: 8080");

  ui.child.kill();
  await expectText("#offline", "its data is stale");
});

test("Database shows roles, lag and replication, and starts switchovers", async (t) => {
  await openPage("/databases");
  await checkAppearance("databases");
  await page.getByRole("link", { name: "orders" }).click();
  await expectText("#topology", /member1.*orders-postgresql-1\s+Not ready, or no role/s);

  // No container runs on a local fleet, so the test suspends the controller and writes its statuses.
  const hubPid = Number.parseInt(readFileSync(fleet.getFilePath("hub", "pennant.pid"), "utf8"));
  process.kill(hubPid, "SIGSTOP");
  t.after(() => process.kill(hubPid, "SIGCONT"));
  const pods = [
    { name: "orders-postgresql-0", role: "primary", accessMode: "ReadWrite" },
    { name: "orders-postgresql-1", role: "replica", accessMode: "Readonly", lag: 4096 },
  ];
  const backup = { lastBackupTime: "2027-01-02T03:00:00Z", archivedUntil: "2027-01-02T09:30:00Z" };
  const components = [{ name: "postgresql", phase: "Running", replicas: 2, readyReplicas: 2, pods, lagUnit: "bytes", backup }];
  const members = ["member1", "member2"].map((cluster) => ({ cluster, phase: "Running", components }));
  const statusPath = "/apis/apps.kubeblocks.io/v1alpha1/namespaces/tour/clusters/orders/status";
  await fleet.sendRequest("hub", "PATCH", statusPath, { status: { phase: "Running", replicas: 4, readyReplicas: 4, members } });
  await expectText(".pods .leader", /orders-postgresql-0\s+primary/);
  await expectText(".pods .follower", /orders-postgresql-1\s+replica lag 4 KiB/);
  await expectText("#topology", /Archived until\s*2027-01-02 09:30:00 UTC/);

  await confirmAction("Switch over", /Make orders-postgresql-1 the leader of orders on member1/);
  await expectText("#operations", "Switchover to orders-postgresql-1");
  const { items } = await fleet.sendRequest("hub", "GET", `${PENNANT_API}/databaseoperations`);
  const expected = { database: "orders", type: "Switchover", clusters: ["member1"], component: "postgresql", candidate: "orders-postgresql-1" };
  assert.equal(items.length, 1);
  assert.partialDeepStrictEqual(items[0].spec, expected);

  const policyPath = `${PENNANT_API}/replicationpolicies`;
  const spec = { database: "orders", initialPrimary: "member1", expose: "NodePort" };
  await fleet.sendRequest("hub", "POST", policyPath, fixtures.buildObject("pennant.dev/v1alpha1", "ReplicationPolicy", "tour/orders", { spec }));
  const clusters = [
    { name: "member1", role: "Primary", state: "Writable" },
    { name: "member2", role: "Standby", state: "Streaming", lagBytes: 3 << 20 },
  ];
  const topology = { epoch: 4, revision: 9, primary: "member1", origin: "member1" };
  await fleet.sendRequest("hub", "PATCH", `${policyPath}/orders/status`, { status: { clusters, topology } });
  await expectText('#topology [data-key="member2"]', /Standby\s+Streaming\s+from member1, lag 3 MiB/);
  await checkAppearance("database");
  await confirmAction("Make primary", /over to cluster member2/);
  const { metadata } = await fleet.sendRequest("hub", "GET", `${policyPath}/orders`);
  assert.partialDeepStrictEqual(JSON.parse(metadata.annotations["pennant.dev/promotion-request"]), { type: "Switchover", cluster: "member2", epoch: 4 });
  await expectText("#stale", "no controller holds the Lease");
});
