// The npm clients against the server in OPENAI_BASE_URL. `test_other_clients.py` runs this.
import assert from "node:assert/strict";
import test from "node:test";
import { openai as vercelOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { Output, generateText, stepCountIs, streamText, tool } from "ai";
import OpenAI from "openai";
import { zodFunction, zodResponseFormat, zodResponsesFunction, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

const question = { role: "user", content: "How many crates are in Oslo?" };
const depot = z.enum(["Oslo", "Tromsø"]);
const Stock = z.object({ depot, crates: z.number().int().min(0).max(9) });
const countCrates = { name: "count_crates", parameters: z.object({ depot }) };
const common = { model: "any", temperature: 0, parallel_tool_calls: false };
const client = new OpenAI();
const compatible = createOpenAICompatible({
  name: "gramserve",
  baseURL: process.env.OPENAI_BASE_URL,
  supportsStructuredOutputs: true, // or the schema is never sent
});

for (const streamed of [false, true]) {
  test(`openai chat, streamed: ${streamed}`, async () => {
    const ask = async (messages, tool_choice) => {
      const response_format = zodResponseFormat(Stock, "stock");
      const body = { ...common, messages, tool_choice, response_format, tools: [zodFunction(countCrates)] };
      const chat = client.chat.completions;
      return (await (streamed ? chat.stream(body).finalChatCompletion() : chat.parse(body))).choices[0].message;
    };
    const first = await ask([question], "required");
    countCrates.parameters.parse(first.tool_calls[0].function.parsed_arguments);
    const result = { role: "tool", tool_call_id: first.tool_calls[0].id, content: "7" };
    Stock.parse((await ask([question, first, result], "none")).parsed);
  });

  test(`openai responses, streamed: ${streamed}`, async () => {
    const ask = (input, tool_choice) => {
      const text = { format: zodTextFormat(Stock, "stock") };
      const body = { ...common, input, tool_choice, text, tools: [zodResponsesFunction(countCrates)] };
      return streamed ? client.responses.stream(body).finalResponse() : client.responses.parse(body);
    };
    const [call] = (await ask([question], "required")).output;
    countCrates.parameters.parse(call.parsed_arguments);
    const result = { type: "function_call_output", call_id: call.call_id, output: "7" };
    Stock.parse((await ask([question, call, result], "none")).output_parsed);
  });

  const models = { responses: vercelOpenAI("any"), chat: vercelOpenAI.chat("any"), compatible: compatible("any") };
  for (const [name, model] of Object.entries(models)) {
    test(`ai ${name}, streamed: ${streamed}`, async () => {
      const ask = streamed ? streamText : generateText;
      const settings = { model, temperature: 0, output: Output.object({ schema: Stock }) };
      const asked = [];
      const execute = async (input) => (asked.push(input.depot), 7);
      const first = await ask({
        ...settings,
        messages: [question],
        tools: { count_crates: tool({ inputSchema: countCrates.parameters, execute }) },
        stopWhen: stepCountIs(2),
        prepareStep: ({ stepNumber }) => ({
          toolChoice: stepNumber ? "none" : { type: "tool", toolName: "count_crates" },
        }),
      });
      Stock.parse(await first.output);
      assert.equal(asked.length, 1);
      // On responses, this sends the earlier output as an item_reference.
      const messages = [question, ...(await first.response).messages, { role: "user", content: "And Tromsø?" }];
      Stock.parse(await (await ask({ ...settings, messages })).output);
    });
  }
}
