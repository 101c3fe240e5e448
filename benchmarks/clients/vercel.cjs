// The Vercel AI SDK. It takes a server's root and a JSON task, and prints a JSON outcome.
const { createOpenAI } = require("@ai-sdk/openai");
const { stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

async function toolLoop(root, task) {
  const cities = [];
  const get_weather = tool({
    description: "Get the current weather in a city.",
    inputSchema: z.object({ city: z.string().describe("The name of the city.") }),
    execute: ({ city }) => {
      cities.push(city);
      return task.weather;
    },
  });
  const model = createOpenAI({ baseURL: `${root}/v1`, apiKey: "any" })("any");
  const run = streamText({ model, prompt: task.question, tools: { get_weather }, stopWhen: stepCountIs(10) });
  for await (const part of run.fullStream) if (part.type === "error") throw part.error;
  console.log(JSON.stringify({ cities, answer: await run.text }));
}

toolLoop(process.argv[2], JSON.parse(process.argv[3]));
