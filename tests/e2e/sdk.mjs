import { HindsightClient } from "@vectorize-io/hindsight-client";

const [baseUrl, bank, step] = process.argv.slice(2);
const sdk = new HindsightClient({ baseUrl });
const report = {};
if (step === "retain") {
  const items = [
    { content: "Alice keeps bees", tags: ["alice"] },
    { content: "Bob rows boats", tags: ["bob"] },
  ];
  report.items = (await sdk.retainBatch(bank, items, { documentId: "shared" })).items_count;
  report.text = (await sdk.getDocument(bank, "shared")).original_text;
}
report.recalled = (await sdk.recall(bank, "bees and boats")).results.length;
console.log(JSON.stringify(report));
