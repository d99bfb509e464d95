// Prints the time until Chromium has loaded and painted each page. Arguments: BASE_URL COOKIE PATH...

import { launchBrowser } from "./browser.js";

const LOAD_COUNT = 3;
const [baseUrl, cookie, ...paths] = process.argv.slice(2);
const [name, value] = cookie.split("=");
const browser = await launchBrowser();
const page = await browser.newPage({ viewport: { width: 1440, height: 900 } });
await page.context().addCookies([{ name, value, url: `${baseUrl}/` }]);
for (const path of paths) {
  const samples = [];
  for (let index = 0; index < LOAD_COUNT; index++) {
    await page.goto(baseUrl + path);
    const milliseconds = await page.evaluate(async () => {
      await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
      return performance.now();
    });
    samples.push((milliseconds / 1000).toFixed(2));
  }
  console.log(`${path} in Chromium: ${samples.join(", ")} s`);
}
await browser.close();
