# Chat prompts for policies.py, written by a language model. The default policy's constants were chosen on `tuning`.
tuning:
  - Explain how a refrigerator keeps food cold.
  - Write a Python function that merges two sorted lists, and explain it.
  - What were the main causes of the French Revolution?
  - Write a short story about a lighthouse keeper who finds a letter.
  - A train covers 180 km in 2.5 hours. How long will 300 km take? Show your steps.
  - Give me a recipe for vegetable curry for four people.
  - Draft an email asking my landlord to repair the heating.
  - Quels sont les avantages et les inconvénients du télétravail ?
  - Plan a three-day trip to Lisbon on a small budget.
  - What is the difference between a stock and a bond?
  - Write a SQL query for each customer's latest order, and say how to make it fast.
  - I keep waking up at 3 a.m. What can I do to sleep better?
  - Write a poem about the first snow in a city.
  - Compare utilitarianism with Kantian ethics.
  - How do vaccines train the immune system?
  - Give me a JSON description of three fictional employees, with addresses and skills.
  - My Docker container exits as soon as it starts. How do I find out why?
  - Explain the rules of chess to a child.
  - Prove that the square root of two is irrational.
  - Suggest ten names for a bakery, each with a slogan.
  - Erkläre, wie ein Elektromotor funktioniert.
  - What should I ask at the end of a job interview, and why?
  - >-
    Summarise this notice and list what residents must do. "From 4 March the water company will replace the mains under
    Mill Road. The work will take six weeks. The road will be closed to cars between 8 and 17 on weekdays, and bus 12
    will go by Station Street. Water will be off on two mornings, announced by text message. Residents should move
    parked cars by 3 March, take their bins to the corner on Tuesdays, and run the cold tap for five minutes after each
    interruption. Anyone who depends on water for medical equipment should call the company now."
  - Act as a medieval innkeeper and tell me the news of the town.
held_out:
  - Why is the sky blue by day and red at sunset?
  - Write a JavaScript function that debounces another function, with an example of its use.
  - How did the printing press change Europe?
  - Tell a bedtime story about a robot who is afraid of the rain.
  - A shop cuts an 80 dollar coat by 25%, then adds 8% tax. What do I pay? Explain each step.
  - How do I bake sourdough bread at home?
  - Write a cover letter for a junior accountant's position.
  - ¿Cuáles son las mejores formas de aprender un idioma nuevo?
  - What should I pack for a week of hiking in Norway in September?
  - Explain inflation, and how central banks respond to it.
  - Write a bash script that backs up a folder and deletes backups older than 30 days.
  - Design a four-week running plan for a beginner.
  - Write song lyrics about leaving a small town.
  - Give the strongest arguments for and against nuclear power.
  - Describe what happens in a cell during mitosis.
  - Make a Markdown table that compares five programming languages.
  - What happens between typing an address in a browser and seeing the page?
  - My puppy chews the furniture. How do I stop it?
  - Find the derivative of x^3 ln(x), and then its minimum.
  - Write a product description for a waterproof backpack.
  - 请介绍一下中国的传统节日。
  - My friend and I had an argument and have not spoken for a month. What should I do?
  - >-
    Turn these notes into minutes with a list of actions. "Tuesday's meeting: Ana, Raj, Tom. The release slips a week
    because payment tests fail on old phones. Raj thinks it is the date library and will try an upgrade by Thursday.
    Support had 40 tickets about password resets, twice the usual number; Tom will rewrite the help page. Ana has two
    designers to interview and wants a volunteer to join. The budget for the offsite is approved but there is no venue.
    Next meeting moves to Wednesday because of the holiday."
  - What are the main themes of Shakespeare's Macbeth?
